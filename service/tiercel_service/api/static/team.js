// Each user's limits, and what they have used.

import { call, nullIfGone, session, withQuery } from "./api.js";
import { button, card, fill, h, keyed, openForm, showError, table } from "./dom.js";
import { amount, integer, short, size } from "./words.js";

const PERIODS = { "": "All time", 30: "The last 30 days", 7: "The last 7 days", 1: "Today, in UTC" };
const limitPath = (user) => `limits/${encodeURIComponent(user).replaceAll(".", "%2E")}`;
const shown = (limit) => (limit == null ? "none" : integer(limit));

function edit({ user = "", max_workers, max_priority }) {
  const name = h("input", { required: true, value: user, readOnly: Boolean(user), maxLength: 64 });
  const workers = h("input", { type: "number", min: 0, value: max_workers ?? "" });
  const priority = h("input", { type: "number", value: max_priority ?? "" });
  const fields = [
    h("label", "User, or * for everyone else", name),
    h("label", "Most workers at a time", workers),
    h("label", "Highest priority", priority),
  ];
  const hint = h(
    "p.soft",
    "An empty field sets no limit. Jobs that are over a lowered limit save, and go back into the queue.",
  );
  const body = () => JSON.stringify({ max_workers: workers.valueAsNumber, max_priority: priority.valueAsNumber }); // NaN becomes null
  openForm("Set limits", "Save", [fields, hint], () =>
    call(limitPath(name.value.trim()), { method: "PUT", body: body() }),
  );
}

// Build the page of usage and limits. An admin can change the limits there.
export function teamPage() {
  const used = h("");
  const limited = h("");
  const own = h("p.soft");
  const isAdmin = session.me.role === "admin";
  const period = h(
    "select.rest",
    { ariaLabel: "Period" },
    Object.entries(PERIODS)
      .reverse()
      .map(([value, name]) => h("option", { value }, name)),
  );
  const remove = (user) => call(limitPath(user), { method: "DELETE" }).catch(nullIfGone).catch(showError);

  async function refresh() {
    const [{ usage }, { limits }, me] = await Promise.all([
      call(withQuery("usage", { days: period.value })),
      call("limits"),
      call("me"),
    ]);
    fill(own, `Your limit on workers: ${shown(me.limits.max_workers)}. On priority: ${shown(me.limits.max_priority)}.`);
    const uses = usage.map((each) =>
      keyed(each.user, [
        each.user,
        integer(each.workers),
        amount(each.worker_hours),
        short(each.tokens),
        size(each.bytes),
      ]),
    );
    fill(
      used,
      uses.length
        ? table("Usage", ["User", "Workers now", "Worker-hours", "Tokens", "Stored?"], uses)
        : h("p.soft", "Nothing has been trained in this time."),
    );
    const rows = limits.map((each) =>
      keyed(each.user, [
        each.user === "*" ? "Everyone else" : each.user,
        shown(each.max_workers),
        shown(each.max_priority),
        isAdmin &&
          h(
            ".row",
            button("Change", () => edit(each)),
            button("Remove", () => remove(each.user)),
          ),
      ]),
    );
    fill(
      limited,
      rows.length
        ? table("Limits", ["User", "Workers", "Priority", h("span.unseen", "Actions")], rows)
        : h("p.soft", "None are set, so jobs go by priority and age."),
    );
  }

  return {
    parts: [
      h(".row", h("h1", "Team"), period, isAdmin && button("Set limits", () => edit({}))),
      own,
      card("Usage", used),
      card("Limits", limited),
    ],
    refresh,
  };
}
