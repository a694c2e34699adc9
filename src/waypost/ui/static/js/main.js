// Which page is shown, and keeping it fresh.
//
// A page is `{ load(parameters, about), View }`. Each poll loads all that the page shows, `title` included, and then
// draws `View` with it in one go. Preact changes only what differs, so whatever was typed or unfolded stays.

import { get, offerToken } from "./lib/api.js";
import { h, render, spelled } from "./lib/dom.js";
import { poll } from "./lib/polling.js";
import { current, here } from "./lib/route.js";
import { restoreScroll } from "./lib/scrolling.js";
import { comparePage } from "./pages/compare.js";
import { Frame } from "./pages/frame.js";
import { inboxPage } from "./pages/inbox.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";

let page, pagePath;
let shown = {}; // The path, parameters, View and data that are on the screen.

function pageAt(path) {
  if (path === "/inbox") return inboxPage();
  if (path === "/compare") return comparePage();
  if (path.startsWith("/runs/")) return runPage(decodeURIComponent(path.slice("/runs/".length)));
  return runsPage();
}

async function update() {
  if (current().parameters.has("token")) {
    const token = current().parameters.get("token");
    history.replaceState(history.state, "", here({ token: null }));
    await offerToken(token);
  }
  const { path, parameters } = current();
  const before = shown;
  try {
    if (path !== pagePath) [page, pagePath] = [pageAt(path), path];
    const about = await get("about");
    const data = await page.load(parameters, about);
    shown = { path, parameters, about, View: page.View, data };
  } catch (problem) {
    // Whatever went wrong, a page that is there stays, with what was typed into it.
    shown = path === before.path ? { ...before, problem } : { path, parameters, about: before.about, problem };
  }
  if (path !== current().path) return (shown = before);
  render(h(Frame, { ...shown, refresh: () => polling.now() }), document.body);
  if (shown.data) document.title = `${spelled(shown.data.title)} · Waypost`;
  if (String(parameters) !== String(current().parameters)) return;
  const arrived = before.path !== undefined && path !== before.path;
  if (arrived && !parameters.has("step")) document.querySelector("main").focus({ preventScroll: true });
  if (shown.data) restoreScroll(arrived || parameters.getAll("after").length !== before.parameters?.getAll("after").length);
}

/** A key presses, or for a field focuses, whatever names it in `aria-keyshortcuts`. */
function pressShortcut(event) {
  const typing = event.target.closest("input:not([type=range]), textarea, select, dialog");
  const commanding = event.metaKey || (event.ctrlKey && !event.altKey); // Some layouts type brackets with AltGr.
  const target = !typing && !commanding && document.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  if (target.matches("input")) target.focus();
  else target.click();
}

document.body.replaceChildren();
const polling = poll(update);
addEventListener("keydown", pressShortcut);
addEventListener("hashchange", polling.now);
