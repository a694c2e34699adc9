// Retrying and cancelling. Each says first what it will do.

import { bound, labelled, optional, tick } from "../forms/fields.js";
import { mayPass, post, runPath } from "../lib/api.js";
import { h, useEffect, useState } from "../lib/dom.js";
import { cost, count, isUsed, tokens } from "../lib/format.js";
import { entries } from "../lib/json.js";
import { runLink } from "../lib/route.js";
import { Dialog } from "../parts/actions.js";
import { some } from "../parts/common.js";

const RETRY_MS = 1000;
const TYPING_PAUSE_MS = 400;

/** A hook: `{ value }` or `{ error }` of the last request that was answered. It asks again once `cause` has come to rest. */
export function useAnswer(request, cause) {
  const [answer, setAnswer] = useState({});
  useEffect(() => {
    let wanted = true;
    let timer = setTimeout(ask, answer.value || answer.error ? TYPING_PAUSE_MS : 0);

    async function ask() {
      try {
        const value = await request();
        if (wanted) setAnswer({ value });
      } catch (error) {
        if (wanted) setAnswer({ error });
        if (wanted && mayPass(error)) timer = setTimeout(ask, RETRY_MS);
      }
    }

    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [cause]);
  return answer;
}

export const unready = ({ error }) =>
  error ? h("p.notice.failed", { role: "alert" }, error.message) : h("p.muted", "Looking at the run…");

/** What a fork or a retry would do. */
export function forecastView({ again, fresh, kept, usage, nothing_runs }) {
  if (nothing_runs) {
    return h(
      "p.notice.suspended",
      h("strong", "Nothing will run, and nothing is paid again. "),
      "Every step has finished here. To run one again, fork from a checkpoint before it.",
    );
  }
  const line = ({ path, times, calls, replayed, usage: used }) =>
    h(
      "li",
      h("strong", path),
      times > 1 && ` ${times} times`,
      entries(calls).length > 0 &&
        ` with ${entries(calls)
          .map(([name, made]) => (made > 1 ? `${name} ×${made}` : name))
          .join(", ")}`,
      isUsed(used) && h("span.muted", ` · ${tokens(used)} · ${cost(used)}`),
      replayed > 0 &&
        h("div.muted", `It replays ${count(replayed, "finished call")}. One whose arguments change is made again.`),
    );
  const calls = again.some((step) => entries(step.calls).length);
  return h(
    ".forecast",
    h(
      isUsed(usage) || calls ? "p.notice.suspended" : "p.muted",
      isUsed(usage) &&
        h(
          "strong",
          `Paid again: ${count(usage.requests, "model request")}, which took ${tokens(usage)} (${cost(usage)}). `,
        ),
      calls && h("strong", "The calls named below are made again. "),
      !isUsed(usage) && !calls && "No recorded call or model request is paid again. ",
      again.length > 0 && "Whatever a step does outside its recorded calls, it does again. ",
      kept > 0 && `${count(kept, "finished step")} ${kept === 1 ? "stays" : "stay"} done.`,
    ),
    again.length
      ? [h("h3", "Runs again"), h("ul.listed", some(again, 8, line))]
      : h("p", "No step that has run will run again."),
    fresh.length > 0 && [
      h("h3", "Has not run yet"),
      h("p", fresh.slice(0, 12).join(", "), fresh.length > 12 && ` and ${fresh.length - 12} more`),
    ],
  );
}

export function RetryDialog({ id, run, close }) {
  const [again, setAgain] = useState([]);
  const forecast = useAnswer(() => post(runPath(id, "forecast"), { action: "retry", again }), again);
  const submit = async () => location.assign(runLink((await post(runPath(id, "retry"), { again })).run_id));
  const choose = (name) =>
    tick(name, again.includes(name), (on) => setAgain(on ? [...again, name] : again.filter((other) => other !== name)));
  return h(
    Dialog,
    { title: "Retry this run", button: forecast.value && h("button.primary", "Start the retry"), submit, close },
    forecast.value
      ? [
          h("p.muted", "A new run goes on from the failure, with the recorded calls and approvals of this one."),
          forecastView(forecast.value),
        ]
      : unready(forecast),
    run.standing_failures.length > 0 &&
      h(
        "fieldset",
        h("legend", "Try again even so"),
        h(
          "small.muted",
          "The code went on from these failures with other calls, so a retry replays them as failed. Tick one only if what followed it does no harm.",
        ),
        run.standing_failures.map(choose),
      ),
  );
}

export function CancelDialog({ id, run, refresh, close }) {
  const [reason, setReason] = useState("");
  const [wasUndoing] = useState(run.undoing); // What the button does must not change under the pointer.
  const [undo, setUndo] = useState(!wasUndoing);
  const owed = run.undos.filter((each) => !["undone", "left as it is"].includes(each.standing));
  const submit = () => post(runPath(id, "cancel"), { reason: reason || null, undo }).then(refresh);
  const [title, label] = wasUndoing ? ["Stop undoing", "Stop without undoing"] : ["Cancel this run", "Cancel the run"];
  return h(
    Dialog,
    { title, button: h("button.danger", label), submit, close },
    h("p.muted", "No further step starts, and its questions are withdrawn. A cancelled run cannot be continued."),
    h(
      "p.muted",
      "An async step is interrupted where it awaits. A plain function that is running cannot be stopped: it runs to its end, and its result is dropped.",
    ),
    owed.length > 0 &&
      h(
        ".forecast",
        !wasUndoing &&
          tick("Undo its work first. Work with an undo that is in flight finishes, and is then undone.", undo, setUndo),
        h("h3", undo ? "Is undone, in this order" : "Stays as it is"),
        h(
          "ul.listed",
          some(owed, 8, ({ what }) => h("li", what)),
        ),
      ),
    labelled(optional("Reason"), h("textarea", { rows: 1, ...bound(reason, setReason) })),
  );
}
