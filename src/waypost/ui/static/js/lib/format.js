// Times, amounts and names, as people read them.

export const figure = (number) => number.toLocaleString("en");

export const count = (number, noun) => `${figure(number)} ${noun}${number === 1 ? "" : "s"}`;

export const shortId = (id) => (/^wf_[0-9a-f]{32}$/.test(id) ? id.slice(0, 11) : id);

export const sentence = (name) => name.replaceAll(/[_-]+/g, " ").replace(/^./, (first) => first.toUpperCase());

export function duration(ms) {
  const seconds = Math.round(ms / 1000);
  if (ms < 1000) return `${Math.max(0, Math.round(ms))} ms`;
  if (seconds < 60) return `${(ms / 1000).toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)} h ${Math.floor(seconds / 60) % 60} min`;
  return `${Math.floor(seconds / 86400)} d ${Math.floor(seconds / 3600) % 24} h`;
}

const relative = new Intl.RelativeTimeFormat("en");
const UNITS = { day: 86_400_000, hour: 3_600_000, minute: 60_000 };

export function ago(ms) {
  const gap = ms - Date.now();
  for (const [unit, size] of Object.entries(UNITS)) {
    const whole = Math.floor(Math.abs(gap) / size + 0.02); // Down, so that no deadline seems further off.
    if (whole) return relative.format(Math.sign(gap) * whole, unit);
  }
  return gap > 2000 ? "in under a minute" : "just now";
}

const exact = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const date = (ms) => exact.format(Number(ms));

export const tokens = (usage) => count(usage.input_tokens + usage.output_tokens, "token");

export function cost({ cost_usd: usd }) {
  return usd == null ? "price unknown" : `$${Number(usd).toFixed(Number(usd) < 1 ? 4 : 2)}`;
}

export const isUsed = (usage) => Boolean(usage?.requests || usage?.input_tokens || usage?.output_tokens);

export const isFinished = (status) => ["completed", "failed", "cancelled"].includes(status);

export const statusName = (status) => (status === "suspended" ? "waiting" : status);

export const spending = (usage) =>
  `${figure(usage.input_tokens)} in · ${figure(usage.output_tokens)} out · ${cost(usage)}`;
