// Calls to the service. The token stays in this tab, and never goes into a URL.

import { watched } from "./banner.js";

export const READ_TIMEOUT_S = 15;
const WRITE_TIMEOUT_S = 60; // a plan looks its sources up, and a branch copies a checkpoint
export const STORE_EVERY_MS = 5000; // between requests that reach the store, which may charge for each
let page = new AbortController();

// Abort the reads of the page that is being left. A browser has only six connections to a host.
export function leavePage() {
  page.abort();
  page = new AbortController();
}

// Return the signal that aborts once the present page is left.
export const pageSignal = () => page.signal;

// The signed-in user, their token and what they may do. `now()` is the service's Unix time in seconds.
export const session = {
  me: null,
  clockAheadMs: 0, // how far the service's clock is ahead of this browser's
  get token() {
    return sessionStorage.getItem("token");
  },
  set token(value) {
    sessionStorage.setItem("token", value);
  },
  get mayWrite() {
    return this.me.role !== "viewer";
  },
  mayChange({ owner }) {
    return this.me.role === "admin" || (this.mayWrite && owner === this.me.user);
  },
  now() {
    return (Date.now() + this.clockAheadMs) / 1000;
  },

  // Sign out, and discard the drafts. With `why`, which the sign-in page shows, it was not the user's wish, and the
  // drafts wait for their return.
  end(why) {
    if (why) sessionStorage.removeItem("token");
    else sessionStorage.clear();
    this.me = null;
    dispatchEvent(new CustomEvent("signedout", { detail: why }));
  },
};

// A failed request. Its `status` is null if the service was not reached, and only bad input has `problems`.
class ApiError extends Error {
  constructor(status, detail) {
    const problems = Array.isArray(detail)
      ? detail.map(({ loc, msg, line }) => ({
          line,
          text: (loc.length > 1 ? `${loc.slice(1).join(".")}: ` : "") + msg,
        }))
      : [];
    super(problems.map(({ text }) => text).join("\n") || detail);
    Object.assign(this, { status, problems });
  }
}

// Send a request with the token, and return its body as `read` gives it. Throws an ApiError on failure, and signs out on
// a 401.
export async function request(path, read, { method = "GET", body, headers, signal } = {}) {
  const { token } = session;
  function unanswered() {
    const why = signal?.reason?.name === "TimeoutError" ? "has not answered in time" : "cannot be reached";
    throw new ApiError(null, `the service ${why}`);
  }
  // With the cache, a browser makes a request wait for an earlier one to the same address.
  const options = { method, body, signal, cache: "no-store" };
  const response = await fetch(path, { ...options, headers: { ...headers, Authorization: `Bearer ${token}` } }).catch(
    unanswered,
  );
  session.clockAheadMs = Date.parse(response.headers.get("Date")) - Date.now() || 0;
  if (response.status === 401 && token === session.token)
    session.end(session.me ? "Your token is no longer valid." : "That token is not valid.");
  if (!response.ok) {
    const answer = await response.json().catch(() => ({}));
    throw new ApiError(response.status, answer.detail ?? `the service answered ${response.status}`);
  }
  return read(response).catch(unanswered);
}

// Send a request with a time limit, and return its body: parsed if it is JSON, and otherwise as text. A GET ends with
// its page.
export function call(path, { signal, ...options } = {}) {
  const limits = options.method
    ? [AbortSignal.timeout(1000 * WRITE_TIMEOUT_S)]
    : [AbortSignal.timeout(1000 * READ_TIMEOUT_S), page.signal];
  const read = (response) =>
    response.headers.get("Content-Type")?.includes("json") ? response.json() : response.text();
  return watched(request(path, read, { ...options, signal: AbortSignal.any(signal ? [signal, ...limits] : limits) }));
}

// Send a POST request, asking that any problems in its body come with line numbers.
export const post = (path, body, { headers, signal } = {}) =>
  call(path, { method: "POST", body, signal, headers: { Prefer: "lines", ...headers } });

// Make a job. A request keeps its idempotency key until it has been answered, so a retry makes no second job.
export async function create(path, body) {
  const name = `unanswered ${path} ${body}`;
  const earlierKey = sessionStorage.getItem(name);
  const key = earlierKey ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem(name, key);
  const job = await post(path, body, { headers: { "Idempotency-Key": key } });
  sessionStorage.removeItem(name);
  // The job of the earlier request is of no use to someone who asks again, if it has been cancelled or has failed.
  return earlierKey && ["cancelled", "failed"].includes(job.state) ? create(path, body) : job;
}

// Build the path of a job, or of something under it.
export const jobPath = (id, rest = "") => `jobs/${encodeURIComponent(id)}${rest}`;

// Add a query string to a path, leaving out empty values.
export const withQuery = (path, query) =>
  `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;

// Turn the 404 or the 409 of something that a job does not have, or not yet, into null. For use with `catch`.
export const nullIfAbsent = (error) => (error.status === 409 ? null : nullIfGone(error));

// Turn a 404 into null, and pass any other error on. For use with `catch`.
export const nullIfGone = (error) => (error.status === 404 ? null : Promise.reject(error));
