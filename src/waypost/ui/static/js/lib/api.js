// Calls to the JSON API. Paths are relative, so the page works under any prefix.

import { parse, stringify } from "./json.js";
import { query } from "./route.js";

const TOKEN = `waypost-token:${location.pathname}`;

/** A link from an earlier start of the inspector must not take the place of a token that works. */
export async function offerToken(token) {
  const hasAnother = ![null, token].includes(localStorage.getItem(TOKEN));
  const refused =
    hasAnother &&
    (await call("about", {}, token).then(
      () => false,
      (error) => error.status === 401,
    ));
  if (!refused) localStorage.setItem(TOKEN, token);
}

let onlyToken;

/** For a page whose token is its own, and must not be kept. */
export const useOnlyToken = (token) => void (onlyToken = token);

export const runPath = (id, part) => `runs/${encodeURIComponent(id)}${part ? `/${part}` : ""}`;

export const get = async (path, parameters) => parse(await call(path + query(parameters)));

/** For large answers that hold none of the user's values. */
export const getPlain = async (path, parameters) => JSON.parse(await call(path + query(parameters)));

export const getFile = async (path, parameters) => (await respond(path + query(parameters))).blob();

export const post = async (path, body = {}) => parse(await call(path, { method: "POST", body: stringify(body) }));

/** Whether the same request may succeed later, as after a restart of the inspector or of its store. */
export const mayPass = ({ status }) => status === 0 || status === 401 || status >= 500;

/** Sent with a request, it lets the request be repeated safely when its response is lost. */
export const newKey = () =>
  Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("");

/** `load`, called again only when its arguments change. Each page keeps its own. */
export function lastOf(load) {
  let asked, answer;
  return async (...given) => {
    const wanted = JSON.stringify(given);
    if (wanted !== asked) [answer, asked] = [await load(...given), wanted];
    return answer;
  };
}

const call = async (...given) => (await respond(...given)).text();

async function respond(path, options, token = onlyToken ?? localStorage.getItem(TOKEN)) {
  const headers = { "Content-Type": "application/json" };
  if (token) headers.Authorization = `Bearer ${encodeURIComponent(token)}`;
  const response = await fetch(`api/${path}`, { headers, ...options }).catch(() => {
    const message = onlyToken
      ? "The server cannot be reached. Check your connection."
      : "The inspector cannot be reached. Is it still running?";
    throw Object.assign(new Error(message), { status: 0 });
  });
  if (response.ok) return response;
  const { detail, problems } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? `The server answered ${response.status}.`), {
    status: response.status,
    problems,
  });
}
