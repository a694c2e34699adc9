// Each entry of the browser's history keeps its place on the page. The browser cannot see to that, since a page's
// data come after it has looked.

import { inThisTab } from "./storage.js";

let shownEntry = null;

history.scrollRestoration = "manual";
addEventListener("scroll", () => {
  if (shownEntry && shownEntry === history.state) inThisTab.set(`scroll:${shownEntry}`, scrollY);
});

/** Whether this entry has been shown before, as after Back. */
export const isRevisit = () => history.state !== null;

/** Call it once a page is drawn. A new entry stays where the last one was, unless it is `anotherPage`. */
export function restoreScroll(anotherPage) {
  if (shownEntry && shownEntry === history.state) return;
  if (isRevisit()) scrollTo(0, inThisTab.get(`scroll:${history.state}`) ?? 0);
  else {
    history.replaceState(`${performance.timeOrigin + performance.now()}`, "");
    if (anotherPage) scrollTo(0, 0);
    inThisTab.set(`scroll:${history.state}`, scrollY || null);
  }
  shownEntry = history.state;
}
