// The fork dialog, and its editor of the state.
//
// An edit is JSON text for the value at a path. A small state is edited as a whole, and a large one part by part, so
// that no box holds more text than a browser can lay out between two keystrokes. Edits stay in the browser until
// the fork has started or they are discarded.

import { readJson } from "../forms/controls.js";
import { bound, labelled, optional } from "../forms/fields.js";
import { get, newKey, post, runPath } from "../lib/api.js";
import { h, spelled, useMemo, useState } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { entries, fitsIn, fromEntries, isObject, member, membersOf, stringify, withMember } from "../lib/json.js";
import { runLink } from "../lib/route.js";
import { inThisBrowser } from "../lib/storage.js";
import { Dialog } from "../parts/actions.js";
import { folded, some } from "../parts/common.js";
import { download, valueView } from "../parts/value.js";
import { forecastView, unready, useAnswer } from "./dialogs.js";

const EDITED_CHARACTERS = 20_000;
const NEW_KEYS = "new keys";

/** It forks `from` a checkpoint, by default the one on show. */
export function ForkDialog({ id, at: shownAt, from, heading, parameters, close }) {
  const [drafts, setDrafts] = inThisBrowser.use(`fork:${id}`, []);
  // A run that has moved on since the dialog was closed must not hide the edit that was begun there.
  const [at] = useState(() => from ?? (parameters.has("at") ? shownAt : (drafts.at(-1)?.at ?? shownAt)));
  const [firstKey, setFirstKey] = useState(newKey);
  const draft = drafts.find((each) => each.at === at) ?? { at, key: firstKey, edits: {} };
  const others = drafts.filter((each) => each.at !== at);
  const discard = () => setDrafts(others.length ? others : null);
  const edit = (place, text) => setDrafts([...others, { ...draft, edits: { ...draft.edits, [place]: text } }]);
  const loaded = useAnswer(() => get(runPath(id, "checkpoint"), { at }));
  const report = loaded.value;
  // An edit can change what runs, since conditions that have led to no finished work are asked again.
  const forecast = useAnswer(
    () =>
      report && post(runPath(id, "forecast"), { action: "fork", at, updates: updatesOf(report.state, draft.edits) }),
    report && JSON.stringify(draft.edits),
  );
  const edited = Object.keys(draft.edits).length > 0;

  async function submit() {
    const body = { at, updates: updatesOf(report.state, draft.edits), idempotency_key: `waypost-fork:${draft.key}` };
    setDrafts([...others, draft]); // If the response is lost, the next press has the same key, and finds the same fork.
    const fork = await post(runPath(id, "fork"), body).catch((error) => {
      if (error.status !== 409) throw error;
      setDrafts([...others, { ...draft, key: newKey() }]);
      throw new Error(
        "An earlier press has started a fork with other edits; it is listed on this run. Press again to start a second.",
      );
    });
    discard();
    setFirstKey(newKey());
    location.assign(runLink(fork.run_id));
  }

  return h(
    Dialog,
    {
      title: heading ?? `Fork from checkpoint ${at}`,
      button: report && h("button.primary", { disabled: Boolean(forecast.error?.status) }, "Start the fork"),
      submit,
      close,
    },
    report
      ? [
          h("p.muted", "A new run starts with this state. Its gates and questions ask again."),
          h(StateEditor, { state: report.state, edits: draft.edits, edit }),
        ]
      : [
          unready(loaded),
          loaded.error &&
            Object.entries(draft.edits).map(([place, text]) =>
              labelled(`Your edit of ${placeName(place)}`, h("textarea.code", { readonly: true, value: text })),
            ),
        ],
    edited &&
      h(
        "p.muted",
        "Your edits are kept until the fork starts. ",
        h("button.more", { type: "button", onclick: discard }, "Discard them"),
      ),
    report && (forecast.value ? forecastView(forecast.value) : unready(forecast)),
  );
}

const placeName = (place) => (place === NEW_KEYS ? "the new keys" : JSON.parse(place).join(" › ") || "the state");

/** The keys that the edits change, each with its whole new value. */
function updatesOf(state, edits) {
  let edited = state;
  for (const [place, text] of Object.entries(edits)) {
    if (!text.trim()) continue;
    try {
      const value = readJson(text);
      if ([NEW_KEYS, "[]"].includes(place) && !isObject(value)) throw new Error("This must be an object.");
      edited =
        place === NEW_KEYS
          ? fromEntries([...entries(edited), ...entries(value)])
          : withMember(edited, JSON.parse(place), value);
    } catch (error) {
      throw new Error(`In ${placeName(place)}: ${error.message}`);
    }
  }
  const [removed] = entries(state).find(([key]) => member(edited, key) === undefined) ?? [];
  if (removed !== undefined) throw new Error(`A fork cannot remove the key "${removed}". Set it to null instead.`);
  const differs = ([key, value]) =>
    member(state, key) === undefined || (value !== state[key] && stringify(value) !== stringify(state[key]));
  return fromEntries(entries(edited).filter(differs));
}

function StateEditor({ state, edits, edit }) {
  const large = useMemo(() => !fitsIn(state, EDITED_CHARACTERS), [state]);
  const box = h("textarea.code", {
    rows: 1,
    placeholder: '{"key": "value"}',
    ...bound(edits[NEW_KEYS] ?? "", (text) => edit(NEW_KEYS, text)),
  });
  return h(
    ".state-editor",
    h(Part, { value: state, path: [], edits, edit }),
    large && labelled(optional("New keys"), box),
  );
}

function Part({ value, path, edits, edit }) {
  const place = JSON.stringify(path);
  const name = path.length ? String(path.at(-1)) : "State";
  const text = useMemo(() => fitsIn(value, EDITED_CHARACTERS) && spelled(stringify(value, "  ")), [value]);
  const members = useMemo(() => membersOf(value), [value]);
  const box = (first, more) =>
    h("textarea.code.editor", {
      rows: 1,
      spellcheck: false,
      ...more,
      ...bound(edits[place] ?? first, (typed) => edit(place, typed)),
    });
  if (text) return labelled(name, box(text));
  if (!members.length) {
    const replacement = box("", { placeholder: "Too long to edit here. Type JSON to take its place." });
    return h(
      ".field",
      labelled(name, replacement),
      folded(count(value.length, "character"), () => [
        h("button.more", { type: "button", onclick: () => download(value) }, "Download"),
        h("div", valueView(value)),
      ]),
    );
  }
  const parts = () =>
    h(
      ".fields",
      some(members, 20, ([key, inner]) => h(Part, { key, value: inner, path: [...path, key], edits, edit })),
    );
  const touched = Object.keys(edits).some((other) => other.startsWith(`${place.slice(0, -1)},`));
  const summary = [
    h("strong", name),
    ` ${count(members.length, Array.isArray(value) ? "item" : "key")}`,
    touched && h("span.tag", "edited"),
  ];
  return path.length ? folded(summary, parts) : parts();
}
