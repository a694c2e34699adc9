// A diagram shows each step once, but in a run it has a path for every lap, item and visit, such as `review[2]/draft`.
// The one on show is that which holds the selected step, else the one most worth seeing.

export const URGENT = ["failed", "suspended", "interrupted", "running"];

export function places(boxes, progress, selected) {
  const groups = new Map(boxes.filter((box) => box.kind === "group").map((box) => [box.path, box]));
  const cyclic = new Set(boxes.filter((box) => box.cyclic).map((box) => box.path));
  const scopes = new Map();
  const itemsOf = (path) =>
    Array.from({ length: progress.items[path] ?? 0 }, (_, i) => progress.steps[`${path}[${i}]`]);

  function pager(noun, path, first, last, fallback) {
    const index = selected?.startsWith(`${path}[`) ? parseInt(selected.slice(path.length + 1)) : fallback;
    return { noun, path, first, last, index, failed: progress.failed[path] ?? [] };
  }

  /** What the paths inside a group begin with, and the choices of item and lap that led there. */
  function scope(name) {
    if (!scopes.has(name)) {
      const group = groups.get(name) ?? { loop: "" in progress.laps };
      const pagers = [];
      let path = name && pathOf(name);
      if (group.each) {
        const items = itemsOf(path);
        const urgent = URGENT.map((status) => items.indexOf(status)).find((index) => index >= 0);
        pagers.push(pager("item", path, 0, items.length - 1, urgent ?? 0));
        path += `[${pagers.at(-1).index}]`;
      }
      if (group.loop) {
        const laps = progress.laps[path] ?? 0;
        pagers.push(pager("lap", path, 1, laps, laps || 1));
        path += `[${pagers.at(-1).index}]`;
      }
      scopes.set(name, { prefix: path && `${path}/`, pagers });
    }
    return scopes.get(name);
  }

  /** The step's path, without the number of a visit. */
  function stepOf(name) {
    const cut = name.lastIndexOf("/");
    return scope(name.slice(0, Math.max(cut, 0))).prefix + name.slice(cut + 1);
  }

  function pathOf(name) {
    const step = stepOf(name);
    const latest = cyclic.has(name) && progress.visits[step];
    return latest ? `${step}[${pager("visit", step, 1, latest, latest).index}]` : step;
  }

  return { scope, stepOf, pathOf, itemsOf };
}
