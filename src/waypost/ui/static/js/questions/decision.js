// How a question ended: which way, by whom, when and why.

import { h } from "../lib/dom.js";
import { sentence } from "../lib/format.js";
import { exactly } from "../parts/common.js";
import { icon } from "../parts/icons.js";

const TONES = {
  rejected: "failed",
  expired: "cancelled",
  withdrawn: "cancelled",
  "not accepted": "failed",
  "answered no": "skipped",
};

export function decisionLine({ verdict, by, reason, at_ms }) {
  const tone = TONES[verdict] ?? "completed";
  return h(
    "p.decision",
    { "data-status": tone },
    icon(tone),
    h(
      "span",
      h("strong", sentence(verdict)),
      by && `${verdict === "not accepted" ? " from" : " by"} ${by}`,
      reason && `: ${reason}`,
    ),
    at_ms != null && exactly(at_ms),
  );
}
