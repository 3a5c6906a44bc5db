// Calls to the service. The token stays in this tab, and never goes into a URL.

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

  // Sign out, and discard any draft. `why` is shown on the sign-in page.
  end(why) {
    sessionStorage.clear();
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

// Send a request with the token, and return the response. Throws an ApiError on failure, and signs out on a 401.
export async function request(path, { method = "GET", body, headers } = {}) {
  const { token } = session;
  const response = await fetch(path, { method, body, headers: { ...headers, Authorization: `Bearer ${token}` } }).catch(
    () => {
      throw new ApiError(null, "the service cannot be reached");
    },
  );
  session.clockAheadMs = Date.parse(response.headers.get("Date")) - Date.now() || 0;
  if (response.status === 401 && token === session.token)
    session.end(session.me ? "Your token is no longer valid." : "That token is not valid.");
  if (!response.ok) {
    const answer = await response.json().catch(() => ({}));
    throw new ApiError(response.status, answer.detail ?? `the service answered ${response.status}`);
  }
  return response;
}

// Send a request, and return the response's body: parsed if it is JSON, and otherwise as text.
export async function call(path, options) {
  const response = await request(path, options);
  return response.headers.get("Content-Type")?.includes("json") ? response.json() : response.text();
}

// Send a POST request, asking that any problems in its body come with line numbers.
export const post = (path, body, headers) =>
  call(path, { method: "POST", body, headers: { Prefer: "lines", ...headers } });

// Send a POST request with an idempotency key. The same request keeps its key until it succeeds, so a retry makes no
// second job.
export async function create(path, body) {
  const earlier = JSON.parse(sessionStorage.getItem("unanswered"));
  const key =
    earlier?.path === path && earlier.body === body
      ? earlier.key
      : crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem("unanswered", JSON.stringify({ path, body, key }));
  const made = await post(path, body, { "Idempotency-Key": key });
  sessionStorage.removeItem("unanswered");
  return made;
}

// Build the path of a job, or of something under it.
export const jobPath = (id, rest = "") => `jobs/${encodeURIComponent(id)}${rest}`;

// Add a query string to a path, leaving out empty values.
export const withQuery = (path, query) =>
  `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`;

// Turn a 404 into null, and pass any other error on. For use with `catch`.
export const nullIfGone = (error) => (error.status === 404 ? null : Promise.reject(error));
