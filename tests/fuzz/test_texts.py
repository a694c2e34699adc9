"""What people type or paste is understood, or is refused with an error of Waypost's. Nothing here connects."""

import itertools
import random

import pytest

from tests.workers.kit import gated, send
from waypost import ValidationError, WorkflowClient, clock, new_key, open_store
from waypost.runtime.links import BadLinkError, read_permit
from waypost.runtime.schedules.cron import Cron
from waypost.stores.postgres.parameters import LIBPQ_PARAMETERS
from waypost.stores.postgres.url import PostgresUrl
from waypost.stores.sealing.keys import read_keys

ODD = [*" \t\n\0,.:;/\\?#@&=%*-+[]09aLWé²٣\ud800", "", "%00", "%ff", "-1", "1e9", "nan", "inf", "9" * 30, "9" * 5000]


def mistyped(texts, count, more=()):
    chance = random.Random(1)
    for _ in range(count):
        text = chance.choice(texts)
        for _ in range(chance.choice([1, 1, 2, 4])):
            at = chance.randint(0, len(text))
            text = text[:at] + chance.choice([*ODD, *more]) + text[at + chance.choice([0, 1, 1, 5]) :]
        yield text


def test_keys():
    first, second = "wpk_" + "0123456789abcdef" * 4, "wpk_" + "fedcba9876543210" * 4
    for text in mistyped([first, f"{first},{second}"], 500):
        try:
            assert len(read_keys(text, "default")) == text.count(",") + 1
        except ValidationError as error:
            assert first[8:16] not in str(error) and second[8:16] not in str(error)


@pytest.mark.parametrize("given", [7, b"", new_key().encode(), [None], [[]], {new_key()}], ids=type)
def test_keys_that_are_no_text(given):
    with pytest.raises(ValidationError):
        read_keys(given, "default")


async def test_question_links():
    async with open_store("memory://") as store:
        run = await gated(store, send).run()
        link = await WorkflowClient(store).question_link(run.run_id, run.interrupts[0].interrupt_id, "https://a.test")
        token = link.partition("#")[2]
        assert (await read_permit(store, token)).run_id == run.run_id
        for text in {*mistyped([token], 500), *ODD} - {token}:
            with pytest.raises(BadLinkError):
                await read_permit(store, text)


def test_cron_lines():
    lines = ["0 2 * * *", "*/15 9-17 1,L JAN-MAR MON#2", "*/10 * * * * *", "30 4 LW * 5L"]
    for line in mistyped(lines, 1500):
        try:
            cron = Cron(line, "Europe/Berlin")
        except ValidationError:
            continue
        ticks = [now := clock.now_ms(), *itertools.islice(cron.after(now), 2)]
        assert ticks == sorted(set(ticks))


def test_time_zones():
    for zone in mistyped(["Europe/Berlin", "UTC"], 300):
        try:
            assert Cron("0 2 * * *", zone).next(0) > 0
        except ValidationError as error:
            assert "time zone" in str(error)


def test_postgres_urls():
    urls = [
        "postgresql://me:hunter2hunter2@db.test:5432/app?sslmode=require&namespace=a&connect_timeout=5",
        "postgres+asyncpg://me@[::1]:5432,db.test/app?password=hunter2hunter2&max_size=5&port=1,2",
    ]
    parameters = [f"&{name}=" for name in sorted({*LIBPQ_PARAMETERS, "schema", "timeout", "min_size", "ssl"})]
    for text in mistyped(urls, 3000, parameters):
        try:
            options = PostgresUrl(text).options
        except ValidationError as error:
            assert "hunter2" not in str(error)
        else:
            assert all(options.dsn(address).startswith("postgresql://?") for address in options.addresses)
