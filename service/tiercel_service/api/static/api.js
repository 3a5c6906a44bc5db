// Calls to the service. The token stays in this tab, and never goes into a URL.

export const session = {
  me: null,
  clockAheadMs: 0,  // the service's, of this browser's
  get token() { return sessionStorage.getItem("token"); },
  set token(value) { sessionStorage.setItem("token", value); },
  get mayWrite() { return this.me.role !== "viewer"; },
  mayChange({ owner }) { return this.me.role === "admin" || (this.mayWrite && owner === this.me.user); },
  now() { return (Date.now() + this.clockAheadMs) / 1000; },

  // Drafts go too. `why` is shown on the next page.
  end(why) {
    sessionStorage.clear();
    this.me = null;
    dispatchEvent(new CustomEvent("signedout", { detail: why }));
  },
};

// Without a status, the service was not reached. Only bad input has `problems`.
class Refusal extends Error {
  constructor(status, detail) {
    const problems = Array.isArray(detail) ? detail.map(({ loc, msg, line }) => ({ line, text: (loc.length > 1 ? `${loc.slice(1).join(".")}: ` : "") + msg })) : [];
    super(problems.map(({ text }) => text).join("\n") || detail);
    Object.assign(this, { status, problems });
  }
}

export async function request(path, { method = "GET", body, headers } = {}) {
  const { token } = session;
  const response = await fetch(path, { method, body, headers: { ...headers, Authorization: `Bearer ${token}` } }).catch(() => {
    throw new Refusal(null, "the service cannot be reached");
  });
  session.clockAheadMs = Date.parse(response.headers.get("Date")) - Date.now() || 0;
  if (response.status === 401 && token === session.token) session.end(session.me ? "Your token is no longer valid." : "That token is not valid.");
  if (!response.ok) {
    const answer = await response.json().catch(() => ({}));
    throw new Refusal(response.status, answer.detail ?? `the service answered ${response.status}`);
  }
  return response;
}

export async function call(path, options) {
  const response = await request(path, options);
  return response.headers.get("Content-Type")?.includes("json") ? response.json() : response.text();
}

export const post = (path, body, headers) => call(path, { method: "POST", body, headers: { Prefer: "lines", ...headers } });

// The same request has the same key until it has been answered, so a second try makes no second job.
export async function create(path, body) {
  const earlier = JSON.parse(sessionStorage.getItem("unanswered"));
  const key = earlier?.path === path && earlier.body === body ? earlier.key : crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem("unanswered", JSON.stringify({ path, body, key }));
  const made = await post(path, body, { "Idempotency-Key": key });
  sessionStorage.removeItem("unanswered");
  return made;
}

export const jobPath = (id, rest = "") => `jobs/${encodeURIComponent(id)}${rest}`;
export const withQuery = (path, query) => `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;
export const nullIfGone = (error) => (error.status === 404 ? null : Promise.reject(error));
