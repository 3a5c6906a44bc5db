// All jobs, and the cluster's use.

import { call } from "./api.js";
import { badge, decimal, figure, fill, h, jobLink, short, title, when, whole } from "./dom.js";

const PAGE = 50;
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

export function jobsPage() {
  const [figures, fault, list, paging] = [h(".figures"), h("p.notice", { hidden: true }), h(".card.scrolls"), h(".row")];
  const [chosen, cursors] = [new Set(), []];
  const compare = h("button", { disabled: true, onclick: () => (location.hash = `#/compare/${[...chosen]}`) }, "Compare");
  const options = STATES.map((value) => h("option", { value }, value));
  const state = h("select.rest", { ariaLabel: "State", onchange: () => turn(() => (cursors.length = 0)) }, h("option", { value: "" }, "All states"), options);
  let next;

  function turn(move) {
    move();
    refresh();
  }

  function choose({ target }) {
    target.checked ? chosen.add(target.value) : chosen.delete(target.value);
    compare.disabled = chosen.size < 2;
  }

  const row = (job) => h("tr",
    h("td", h("input", { type: "checkbox", value: job.id, checked: chosen.has(job.id), onchange: choose, ariaLabel: `Compare ${title(job)}` })),
    h("td", jobLink(job.id, title(job)), job.name && h(".soft.roomy", job.id)),
    h("td", badge(job), job.reason && h(".soft", job.reason.slice(0, 160))),
    h("td", h("progress", { max: job.total_steps, value: job.step }), h(".soft", `${whole(job.step)} / ${whole(job.total_steps)}`)),
    h("td.roomy", decimal(job.loss)),
    h("td.roomy", job.owner),
    h("td.roomy", when(job.created_at)),
  );

  async function refresh() {
    const query = new URLSearchParams(Object.entries({ limit: PAGE, state: state.value, after: cursors.at(-1) }).filter(([, value]) => value));
    const [page, cluster] = await Promise.all([call(`jobs?${query}`), call("cluster")]);
    next = page.next;
    fill(figures, clusterFigures(cluster));
    Object.assign(fault, { hidden: !cluster.reason, textContent: cluster.reason });
    const heads = h("tr", ["", "Job", "State", "Steps"].map((name) => h("th", name)), ["Loss", "Owner", "Submitted"].map((name) => h("th.roomy", name)));
    const nothing = h(".empty", state.value ? `No job is ${state.value}.` : ["No jobs yet. ", h("a", { href: "#/new" }, "Write the first one"), "."]);
    fill(list, page.jobs.length ? h("table", h("thead", heads), h("tbody", page.jobs.map(row))) : nothing);
    fill(paging,
      cursors.length > 0 && h("button", { onclick: () => turn(() => cursors.pop()) }, "Newer"),
      next && h("button", { onclick: () => turn(() => cursors.push(next)) }, "Older"),
    );
  }

  return { parts: [h(".row", h("h1", "Jobs"), state, compare), fault, figures, list, paging], refresh };
}
