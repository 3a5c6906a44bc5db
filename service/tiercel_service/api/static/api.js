// Calls to the service. The token stays in this tab, and never goes into a URL.

export const session = {
  get token() { return sessionStorage.getItem("token"); },
  set token(value) { value ? sessionStorage.setItem("token", value) : sessionStorage.removeItem("token"); },
};

export class Refusal extends Error {
  constructor(status, detail) {
    const problems = Array.isArray(detail) ? detail.map(({ loc, msg }) => ({ path: loc.slice(1), message: msg })) : [];
    super(problems.map(({ path, message }) => (path.length ? `${path.join(".")}: ` : "") + message).join("\n") || detail);
    Object.assign(this, { status, problems });
  }
}

export async function call(path, { method = "GET", body } = {}) {
  const response = await fetch(path, { method, body, headers: { Authorization: `Bearer ${session.token}` } });
  if (!response.ok) {
    const answer = await response.json().catch(() => ({ detail: `the service answered ${response.status}` }));
    throw new Refusal(response.status, answer.detail);
  }
  return response.headers.get("Content-Type")?.includes("json") ? response.json() : response.text();
}

export const post = (path, body) => call(path, { method: "POST", body });
export const jobPath = (id, rest = "") => `jobs/${encodeURIComponent(id)}${rest}`;
