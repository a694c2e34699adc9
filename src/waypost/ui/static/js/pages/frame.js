// What stands around every page: the way to the others, the theme, and what went wrong.

import { Fragment, h, useLayoutEffect } from "../lib/dom.js";
import { figure } from "../lib/format.js";
import { inThisBrowser } from "../lib/storage.js";
import { empty } from "../parts/common.js";
import { icon } from "../parts/icons.js";

const DEAD_ENDS = { 401: ["lock", "This inspector is locked"], 404: ["search", "Not found"] };

export function Frame({ path, parameters, about, data, problem, refresh }) {
  const deadEnd = !data && DEAD_ENDS[problem?.status];
  const within = ["/inbox", "/fleet"].includes(path) ? path : "/runs";
  const tab = (to, ...label) => h("a", { href: `#${to}`, "aria-current": to === within ? "page" : null }, ...label);
  return h(
    Fragment,
    h(
      "header.top",
      h(
        "a.brand",
        { href: "#/runs", "aria-label": "Waypost" },
        h("img", { src: "icon.svg", alt: "", width: 24, height: 24 }),
        h("span", "Waypost"),
      ),
      h(
        "nav",
        { "aria-label": "Main" },
        tab("/runs", "Runs"),
        tab("/inbox", "Inbox ", about?.open_questions > 0 && h("span.count", figure(about.open_questions))),
        tab("/fleet", "Fleet"),
      ),
      h("span.store.muted.clipped", { title: about?.store }, about?.store),
      about?.read_only && h("span.tag", "Read-only"),
      h(ThemeSwitch),
    ),
    problem && !deadEnd && h("p.notice.failed.problem", { role: "alert" }, problem.message),
    h(
      "main",
      { tabindex: -1 },
      deadEnd &&
        empty(...deadEnd, problem.message, problem.status === 404 && [" ", h("a", { href: "#/runs" }, "See all runs")]),
      data && h(data.View, { key: path, ...data, parameters, about, refresh }),
    ),
  );
}

const applyTheme = () => void (document.documentElement.dataset.theme = inThisBrowser.get("theme") ?? "");
applyTheme(); // Before the first data have come, or the other theme would flash.

function ThemeSwitch() {
  const [theme, setTheme] = inThisBrowser.use("theme", "");
  useLayoutEffect(applyTheme, [theme]);

  function onclick() {
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const wanted = (theme || system) === "dark" ? "light" : "dark";
    setTheme(wanted === system ? null : wanted);
  }

  return h("button.quiet", { type: "button", "aria-label": "Switch between light and dark", onclick }, icon("theme"));
}
