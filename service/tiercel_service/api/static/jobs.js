// All jobs, and the cluster's use. The address holds the filters, and the history the page and the ticks.

import { call, jobPath, nullIfGone, session, withQuery } from "./api.js";
import { button, figure, fill, h, isInUse, keyed, latest, link, notices, table } from "./dom.js";
import { badge, decimal, duration, progress, short, title, when, whole } from "./words.js";

const [PAGE, TYPING_MS] = [50, 200];
const STATES = ["queued", "starting", "running", "stopping", "paused", "succeeded", "failed", "cancelled"];

function clusterFigures({ jobs, nodes, resources }) {
  const used = Object.entries(resources).filter(([, resource]) => resource.total);
  return [
    figure("Running", whole(jobs.starting + jobs.running + jobs.stopping)),
    figure("Queued", whole(jobs.queued)),
    figure("Nodes", whole(nodes)),
    used.map(([name, { used, total }]) => figure(`${name}s in use`, `${short(used)} of ${short(total)}`)),
  ];
}

export function jobsPage(query) {
  const [figures, fault, list, paging] = [h(".figures"), h(".stack"), h(".card.jobs"), h(".row")];
  const [chosen, cursors] = [new Set(history.state?.chosen), history.state?.cursors ?? []];
  const compare = button("Compare", () => (location.hash = `#/compare/${[...chosen]}`), chosen.size > 1);
  const search = h("input.search", { type: "search", maxLength: 256, placeholder: "Name or owner", ariaLabel: "Search by name or owner", value: query.get("search") ?? "" });
  const options = STATES.map((value) => h("option", { value, selected: value === query.get("state") }, value));
  const state = h("select", { ariaLabel: "State" }, h("option", { value: "" }, "All states"), options);
  const filters = () => ({ search: search.value.trim(), state: state.value });
  const address = () => withQuery("jobs", { limit: PAGE, ...filters(), after: cursors.at(-1) });
  const reload = latest(() => refresh(), () => {}, TYPING_MS);  // a failure shows at the next refresh
  let shownAddress;

  function remember() {
    history.replaceState({ ...history.state, chosen: [...chosen], cursors }, "", withQuery("#/", filters()));
  }

  function turn(move) {
    move();
    remember();
    reload();
  }

  function choose({ target }) {
    target.checked ? chosen.add(target.value) : chosen.delete(target.value);
    compare.disabled = chosen.size < 2;
    remember();
  }

  const row = (job) => keyed(job.id, [
    h("input", { type: "checkbox", value: job.id, checked: chosen.has(job.id), onchange: choose, ariaLabel: `Compare ${title(job)}` }),
    [h(".cut", { title: title(job) }, link("jobs", job.id, title(job))), h(".soft.small.cut", job.sweep ? link("sweeps", job.sweep) : job.id)],
    [badge(job), h(".soft.small.cut", { title: job.reason ?? "" }, job.reason ?? (job.seconds_left ? `${duration(job.seconds_left)} left` : "\u00a0"))],
    progress(job),
    decimal(job.loss),
    h(".cut", job.owner),
    when(job.created_at),
  ]);

  // A row that has the focus or a selection stays, also once it no longer matches.
  async function withThoseInUse(jobs) {
    const ids = [...list.querySelectorAll("tbody tr")].filter((each) => isInUse(each) && !jobs.some(({ id }) => id === each.key));
    const kept = await Promise.all(ids.map(({ key }) => call(jobPath(key)).catch(nullIfGone)));
    return [...jobs, ...kept.filter(Boolean)].sort((a, b) => b.created_at - a.created_at);
  }

  function nothing() {
    if (search.value || state.value || cursors.length) return "No job matches.";
    return ["No jobs yet. ", session.mayWrite && h("a", { href: "#/new" }, "Write the first one.")];
  }

  async function refresh() {
    const asked = address();
    const [page, cluster] = await Promise.all([call(asked), call("cluster")]);
    const jobs = asked === shownAddress ? await withThoseInUse(page.jobs) : page.jobs;
    if (asked !== address()) return;
    shownAddress = asked;
    fill(figures, clusterFigures(cluster));
    fill(fault, notices(cluster.reason ? [cluster.reason] : []));
    const heads = [h("span.unseen", "Compare"), "Job", "State", "Steps", "Loss?", "Owner?", "Submitted?"];
    fill(list, jobs.length ? table("Jobs", heads, jobs.map(row)) : h("p.empty", nothing()));
    const turns = [button("Newer", () => turn(() => cursors.pop()), cursors.length), button("Older", () => turn(() => cursors.at(-1) === page.next || cursors.push(page.next)), page.next)];
    fill(paging, (cursors.length > 0 || page.next) && turns);
  }

  search.oninput = state.onchange = () => turn(() => (cursors.length = 0));
  return { parts: [h(".row", h("h1", "Jobs"), h(".row.rest", search, state, compare)), fault, figures, list, paging], refresh };
}
