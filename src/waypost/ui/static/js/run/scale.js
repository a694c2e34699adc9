// The timeline's axis. A long stretch in which nothing ran is drawn short, or a day's wait would hide all the work.

const LEAST_GAP_MS = 1000;
const MOST_GAPS = 6;
const GAP_SHARE = 0.25; // Of the time that is drawn to scale.

export function timeScale(spans, now) {
  const endOf = (span) => span.end_ms ?? Math.max(now, span.start_ms);
  const start = spans.reduce((least, span) => Math.min(least, span.start_ms), Infinity);
  const end = spans.reduce((most, span) => Math.max(most, endOf(span)), start);

  let idle = [];
  let reached = start;
  for (const span of spans.filter((each) => each.kind === "work").sort((a, b) => a.start_ms - b.start_ms)) {
    if (span.start_ms > reached) idle.push([reached, span.start_ms]);
    reached = Math.max(reached, endOf(span));
  }
  idle.push([reached, end]);

  const size = ([from, to]) => to - from;
  const total = (stretches) => stretches.reduce((sum, stretch) => sum + size(stretch), 0);
  const busy = end - start - total(idle);
  idle = idle.filter((stretch) => size(stretch) > Math.max(LEAST_GAP_MS, busy / 2));
  idle = idle.sort((a, b) => size(b) - size(a)).slice(0, MOST_GAPS);

  const toScale = Math.max(1, end - start - total(idle));
  const gapSize = toScale * GAP_SHARE;
  function shareOf(ms) {
    const saved = idle.reduce((sum, gap) => sum + clamp((ms - gap[0]) / size(gap)) * (size(gap) - gapSize), 0);
    return clamp((ms - start - saved) / (toScale + idle.length * gapSize));
  }

  function timeAt(share) {
    let [low, high] = [start, end];
    while (high - low > 1) {
      const middle = (low + high) / 2;
      if (shareOf(middle) < share) low = middle;
      else high = middle;
    }
    return share === 0 ? start : high;
  }

  const ticks = [0, 0.25, 0.5, 0.75, 1].map((share) => ({ share, ms: timeAt(share) - start }));
  return { end, shareOf, ticks, gaps: idle.map((gap) => gap.map(shareOf)) };
}

const clamp = (share) => Math.min(1, Math.max(0, share));
