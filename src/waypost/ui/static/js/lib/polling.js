const REST_MS = 700;

/** Run `task` now, whenever asked, and after each rest while the page is visible; never twice at once. */
export function poll(task) {
  let timer, running, wanted;

  /** It resolves once a run of `task` that began after the call has ended. */
  function now() {
    wanted = true;
    return (running ??= catchUp());
  }

  async function catchUp() {
    clearTimeout(timer);
    let started;
    try {
      while (wanted) {
        wanted = false;
        started = performance.now();
        await task();
      }
    } finally {
      running = null;
      rest(Math.max(REST_MS, 2 * (performance.now() - started))); // A slow store gets longer rests.
    }
  }

  function rest(ms) {
    timer = setTimeout(() => (document.hidden ? rest(ms) : now()), ms);
  }

  now();
  return { now };
}
