// The URL's fragment says all that is shown: `#/runs/ID?tab=timeline&step=pay&at=7`.

export function current() {
  const [, path, search] = location.hash.match(/^#?(\/[^?]*)?\??(.*)$/s);
  return { path: path ?? "/runs", parameters: new URLSearchParams(search) };
}

export function query(parameters = {}) {
  const pairs = Object.entries(parameters).flatMap(([name, values]) =>
    [values].flat().flatMap((value) => (value == null || value === "" ? [] : [[name, value]])),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

export const runLink = (id, parameters) => `#/runs/${encodeURIComponent(id)}${query(parameters)}`;

/** This page with some parameters changed. Null removes one. A call belongs to its step, and goes with it. */
export function here(changes) {
  const { path, parameters } = current();
  const kept = Object.fromEntries([...parameters.keys()].map((name) => [name, parameters.getAll(name)]));
  return `#${path}${query({ ...kept, ...("step" in changes && { call: null }), ...changes })}`;
}

/** Change parameters without adding to the browser's history. */
export const adjust = (changes) => location.replace(here(changes));

/** Another filter makes another list, which starts at its first page. */
export const filterBy = (changes) => adjust({ ...changes, after: null });
