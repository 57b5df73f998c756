// HTTP client for the public API.

import { getAuthHeader } from "./credentials.js";
import { waitForPointerRelease } from "./pointer.js";

const MAX_QUERY_LENGTH = 8000; // Common proxies reject longer URLs.

/** Dispatches "unauthorized" on HTTP 401, and "invalidate" when displayed data may be stale. */
export const apiEvents = new EventTarget();

export class ApiError extends Error {
  constructor(status, code, message) {
    super(message);
    Object.assign(this, { status, code, isTransient: [0, 429, 502, 503, 504].includes(status) });
  }
}

/** Rejection handler for `fetch` and for reading a response body. */
export function throwUnreachable() {
  throw new ApiError(0, "unreachable", "The API cannot be reached.");
}

/** Template tag that URL-encodes each value as one path segment: path`/sessions/${id}`. */
export const path = (strings, ...values) => String.raw(strings, ...values.map(encodeURIComponent));

/** Omits falsy values other than 0. An array value becomes a repeated parameter. */
export const buildQuery = (params) =>
  new URLSearchParams(
    Object.entries(params).flatMap(([name, value]) =>
      [value === 0 ? value : value || []].flat().map((item) => [name, item]),
    ),
  );

export const generateIdempotencyKey = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(16)), (byte) =>
    byte.toString(16).padStart(2, "0"),
  ).join("");

/** Sends a request to `url`, relative to /v1. Throws `ApiError` unless the status is 2xx. */
export async function fetchResponse(
  url,
  { method = "GET", params = {}, json, body, idempotencyKey, headers = {}, signal } = {},
) {
  const queryString = String(buildQuery(params));
  if (queryString.length > MAX_QUERY_LENGTH) {
    throw new ApiError(
      414,
      "too_large",
      "The options exceed the query string limit of 8,000 characters.",
    );
  }
  const defaultHeaders = {
    Authorization: getAuthHeader(),
    "Idempotency-Key": idempotencyKey,
    "Content-Type": json && "application/json",
  };
  const response = await fetch(`../v1${url}${queryString && `?${queryString}`}`, {
    method,
    headers: Object.entries({ ...defaultHeaders, ...headers }).filter(([, value]) => value),
    body: json ? JSON.stringify(json) : body,
    cache: "no-store",
    signal,
  }).catch(throwUnreachable);
  if (response.ok) return response;
  if (response.status === 401) apiEvents.dispatchEvent(new Event("unauthorized"));
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(
    response.status,
    error?.code,
    error?.message ?? `The API returned HTTP ${response.status}.`,
  );
}

// A double can round an integer of 16 or more digits. This reviver keeps the source text, so that
// an approval displays exactly the arguments that the tool receives.
const preserveLargeIntegers = (_, value, context) =>
  typeof value === "number" && /^-?\d{16,}$/.test(context?.source)
    ? JSON.rawJSON(context.source)
    : value;

/** Returns the parsed response body, or null if the body is empty. */
export async function fetchJson(url, options) {
  const text = await (await fetchResponse(url, options)).text().catch(throwUnreachable);
  return text
    ? JSON.parse(text, /[:,[]-?\d{16}/.test(text) ? preserveLargeIntegers : undefined)
    : null;
}

/** Sends a GET with a 60 s timeout. The result is deferred while the pointer is pressed. */
export const getJson = (url, params) =>
  fetchJson(url, { params, signal: AbortSignal.timeout(60_000) }).finally(waitForPointerRelease);

/** Sends a state-changing request (POST by default), then dispatches "invalidate". */
export async function sendMutation(url, options) {
  try {
    return await fetchJson(url, { method: "POST", ...options });
  } finally {
    // Also dispatched on failure, because a rejected request often means that the page is stale.
    apiEvents.dispatchEvent(new Event("invalidate"));
  }
}
