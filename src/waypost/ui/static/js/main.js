// The frame around the pages: which one is shown, keeping it fresh, and what went wrong.

import { get, keepToken } from "./lib/api.js";
import { setText, spelled } from "./lib/dom.js";
import { poll } from "./lib/polling.js";
import { current, here } from "./lib/route.js";
import { comparePage } from "./pages/compare.js";
import { inboxPage } from "./pages/inbox.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { empty, updateTimes } from "./parts/common.js";
import { icon } from "./parts/icons.js";

const THEME = "waypost-theme";
const MOST_COUNTED = 20;
const main = document.querySelector("main");
const part = (id) => document.getElementById(id);

let shownPath, polling;

/** A page is `{ element, update(parameters, about) }`; `update` returns its title. */
function pageAt(path) {
  const refresh = () => polling.now();
  if (path === "/inbox") return inboxPage(refresh);
  if (path === "/compare") return comparePage();
  if (path.startsWith("/runs/")) return runPage(decodeURIComponent(path.slice("/runs/".length)), refresh);
  return runsPage();
}

function navigate() {
  const { path, parameters } = current();
  if (parameters.has("token")) {
    keepToken(parameters.get("token"));
    history.replaceState(null, "", here({ token: null }));
  }
  if (path === shownPath) return polling.now();
  polling?.stop();
  const arriving = shownPath !== undefined;
  shownPath = path;
  part("to-runs").ariaCurrent = path === "/inbox" ? null : "page";
  part("to-inbox").ariaCurrent = path === "/inbox" ? "page" : null;

  let page;
  polling = poll(async (left) => {
    try {
      const about = await updateFrame();
      if (left()) return;
      page ??= pageAt(path);
      if (!page.element.isConnected) show(page.element, arriving);
      const title = await page.update(current().parameters, about);
      if (left()) return;
      document.title = `${spelled(title)} · Waypost`;
      part("problem").hidden = true;
    } catch (error) {
      if (!left()) report(error);
    }
  });
}

function show(element, focus) {
  main.replaceChildren(element);
  if (focus) main.focus();
}

async function updateFrame() {
  const [about, inbox] = await Promise.all([get("about"), get("inbox", { limit: MOST_COUNTED })]);
  part("store").textContent = part("store").title = spelled(about.store);
  part("read-only").hidden = !about.read_only;
  part("waiting").hidden = !inbox.items.length;
  part("waiting").textContent = inbox.items.length + (inbox.next ? "+" : "");
  updateTimes();
  return about;
}

/** Trouble that may pass leaves the page, and what was typed into it, in place. */
function report(error) {
  const lasting = error.status === 401 || error.status === 404;
  if (lasting) {
    const [symbol, title] = error.status === 401 ? ["lock", "This inspector is locked"] : ["search", "Not found"];
    if (main.textContent !== title + spelled(error.message)) show(empty(symbol, title, error.message));
    if (error.status === 404) {
      polling.stop();
      shownPath = null;
    }
  } else {
    setText(part("problem"), error.message);
  }
  part("problem").hidden = lasting;
}

function setUpTheme() {
  const root = document.documentElement;
  root.dataset.theme = localStorage.getItem(THEME) ?? "";
  part("theme").append(icon("theme"));
  part("theme").addEventListener("click", () => {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const wanted = (root.dataset.theme || system) === "dark" ? "light" : "dark";
    localStorage.setItem(THEME, (root.dataset.theme = wanted === system ? "" : wanted));
  });
}

/** A key presses, or for a field focuses, whatever names it in `aria-keyshortcuts`. */
function pressShortcut(event) {
  const typing = event.target.closest("input:not([type=range]), textarea, select, dialog");
  const commanding = event.metaKey || (event.ctrlKey && !event.altKey); // Some layouts type brackets with AltGr.
  const target = !typing && !commanding && main.querySelector(`[aria-keyshortcuts="${CSS.escape(event.key)}"]`);
  if (!target) return;
  event.preventDefault();
  if (target.matches("input")) target.focus();
  else target.click();
}

setUpTheme();
addEventListener("keydown", pressShortcut);
addEventListener("hashchange", navigate);
navigate();
