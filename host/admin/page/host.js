// Requests to the host. The token is kept for this tab alone, and travels only in a header.

const PATIENCE_MS = 8000;

export class Unauthorized extends Error {}
export class Refused extends Error {}

async function request(path, secret, options) {
  const headers = { authorization: `Bearer ${secret}`, "content-type": "application/json" };
  const response = await fetch(path, { headers, ...options });
  if (response.status === 401) throw new Unauthorized();
  if (!response.ok) throw new Refused(await response.text());
  return response.json();
}

const token = () => sessionStorage.getItem("token");

export const hasToken = () => token() !== null;
export const forgetToken = () => sessionStorage.removeItem("token");

/** The one database of many that the page shows. */
let unit = null;
export const shownUnit = () => unit;
export const showUnit = (name) => (unit = name);
const scoped = (path) => (unit === null ? path : `${path}?database=${encodeURIComponent(unit)}`);

export const read = (path) => request(scoped(`page/${path}`), token(), { signal: AbortSignal.timeout(PATIENCE_MS) });

/** It has no time limit, since a change may have plugins to compile. */
export function control(body) {
  const isForAll = "reload" in body || "rollback" in body;
  return request(isForAll ? "control" : scoped("control"), token(), { method: "POST", body: JSON.stringify(body) });
}

/** `text` is an address from `lsnpipe open`, or the token itself. */
export async function signIn(text) {
  const [, isTicket, secret] = text.trim().match(/(?:(#ticket=)|^)([0-9a-f]{64})$/) ?? [];
  if (!secret) throw new Unauthorized();
  sessionStorage.setItem("token", isTicket ? await request("page/token", secret, { method: "POST" }) : secret);
}
