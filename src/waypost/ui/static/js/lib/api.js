// Calls to the JSON API. Paths are relative, so the page works under any prefix.

import { parse, stringify } from "./json.js";
import { query } from "./route.js";

const TOKEN = `waypost-token:${location.pathname}`;

export const keepToken = (token) => localStorage.setItem(TOKEN, token);

export const runPath = (id, part) => `runs/${encodeURIComponent(id)}${part ? `/${part}` : ""}`;

export const get = async (path, parameters) => parse(await call(path + query(parameters)));

/** For large answers that hold none of the user's values. */
export const getPlain = async (path, parameters) => JSON.parse(await call(path + query(parameters)));

export const post = async (path, body = {}) => parse(await call(path, { method: "POST", body: stringify(body) }));

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  const token = localStorage.getItem(TOKEN);
  if (token) headers.Authorization = `Bearer ${encodeURIComponent(token)}`;
  const response = await fetch(`api/${path}`, { headers, ...options }).catch(() => {
    throw new Error("The inspector cannot be reached. Is it still running?");
  });
  if (response.ok) return response.text();
  const { detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? `The server answered ${response.status}.`), { status: response.status });
}
