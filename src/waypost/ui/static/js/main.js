// Which page is shown, and keeping it fresh.
//
// A page is a function that loads all that it shows, with its `title` and the `View` that draws it. Each poll calls it,
// and then draws in one go. Preact changes only what differs, so whatever was typed or unfolded stays.

import { get, offerToken } from "./lib/api.js";
import { h, render, spelled } from "./lib/dom.js";
import { poll } from "./lib/polling.js";
import { current, here } from "./lib/route.js";
import { restoreScroll } from "./lib/scrolling.js";
import { Frame } from "./pages/frame.js";
import { runPage } from "./pages/run.js";

let page, pagePath;
let shown = {}; // The path, parameters and data that are on the screen.

async function pageAt(path) {
  if (path === "/inbox") return (await import("./pages/inbox.js")).inboxPage();
  if (path === "/fleet") return (await import("./pages/fleet.js")).fleetPage();
  if (path === "/compare") return (await import("./pages/compare.js")).comparePage();
  if (path.startsWith("/runs/")) return runPage(decodeURIComponent(path.slice("/runs/".length)));
  return (await import("./pages/runs.js")).runsPage();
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
    if (path !== pagePath) [page, pagePath] = [await pageAt(path), path];
    const [about, data] = await Promise.all([get("about"), page(parameters)]);
    shown = { path, parameters, about, data };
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
  if (shown.data) {
    restoreScroll(
      (arrived && !parameters.has("step")) ||
        String(parameters.getAll("after")) !== String(before.parameters?.getAll("after") ?? ""),
    );
  }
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
