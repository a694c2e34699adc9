const REST_MS = 700;

/** Run `task` now, whenever asked, and after each rest while the page is visible; never twice at once. */
export function poll(task) {
  let timer, busy, wanted, stopped;

  async function now() {
    wanted = true;
    if (busy) return;
    busy = true;
    clearTimeout(timer);
    let started;
    while (wanted && !stopped) {
      wanted = false;
      started = performance.now();
      await task(() => stopped);
    }
    busy = false;
    if (!stopped) rest(Math.max(REST_MS, 2 * (performance.now() - started))); // A slow store gets longer rests.
  }

  function rest(ms) {
    timer = setTimeout(() => (document.hidden ? rest(ms) : now()), ms);
  }

  function stop() {
    stopped = true;
    clearTimeout(timer);
  }

  now();
  return { now, stop };
}
