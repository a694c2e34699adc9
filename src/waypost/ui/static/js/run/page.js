// One run: its heading, one of its views, the slider through its checkpoints, and the panel beside them.

import { h } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { here } from "../lib/route.js";
import { CallPanel, CallTree } from "./calls.js";
import { Checkpoints } from "./checkpoints.js";
import { Graph } from "./graph.js";
import { Heading } from "./heading.js";
import { Overview } from "./overview.js";
import { Slider } from "./slider.js";
import { Step } from "./step.js";
import { Timeline } from "./timeline.js";

const VIEWS = { graph: Graph, calls: CallTree, timeline: Timeline, checkpoints: Checkpoints };

export function Run(page) {
  const tabLink = (name) =>
    h(
      "a",
      {
        key: name,
        href: here({ tab: name === page.tabs[0] ? null : name }),
        "aria-current": name === page.tab ? "page" : null,
      },
      sentence(name),
    );
  return h(
    ".run",
    h(Heading, page),
    h(
      ".run-body",
      h(
        ".card.views",
        h("nav.tabs", { "aria-label": "Views" }, page.tabs.map(tabLink)),
        h(".stage", h(VIEWS[page.tab], page)),
        h(Slider, page),
      ),
      h(
        "aside.card.panel",
        { key: `${page.step} ${page.call}`, "aria-label": "Details" },
        h(page.call !== undefined ? CallPanel : page.step ? Step : Overview, page),
      ),
    ),
  );
}
