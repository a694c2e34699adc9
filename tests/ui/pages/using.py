"""Using a page as a person would."""

import pytest

in_the_browser = pytest.mark.asyncio(loop_scope="session")
on_both_stores = pytest.mark.parametrize("store_url", ["sqlite", "postgres"], indirect=True)


async def go(page, view):
    await page.evaluate("(view) => location.assign('#' + view)", view)


async def press(page, name, role="button"):
    await page.get_by_role(role, name=name, exact=True).click()


async def tab_to(page, target):
    await target.wait_for()
    for _ in range(40):
        await page.keyboard.press("Tab")
        if await target.evaluate("(element) => element === document.activeElement"):
            return
    pytest.fail(f"Tab never reaches {target}")


def status_of(page):
    return page.locator(".title .badge")


def box(page, path):
    return page.locator(f'.box[data-path="{path}"]')


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def card(page, text):
    return page.locator(".ask, .asking").filter(has_text=text)
