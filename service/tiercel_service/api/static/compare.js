// Several jobs' curves, and where their specs differ.

import { call, jobPath } from "./api.js";
import { Chart, COLOURS, SCALES, axisChoice, line } from "./charts.js";
import { Curve } from "./curve.js";
import { card, fill, h, jobLink, table, title } from "./dom.js";

const SERIES = {
  loss: "Loss",
  val_loss: "Validation loss",
  lr: "Learning rate",
  grad_norm: "Gradient norm",
  global_batch_size: "Global batch size",
  tokens_per_second: "Tokens per second",
  moe_drop_rate: "Drop rate",
};

function flatten(section, prefix = "") {
  return Object.entries(section).flatMap(([key, value]) =>
    value?.constructor === Object ? flatten(value, `${prefix}${key}.`) : [[prefix + key, JSON.stringify(value)]]);
}

function differences(jobs) {
  const specs = jobs.map((job) => new Map(flatten(job.spec)));
  const keys = [...new Set(specs.flatMap((spec) => [...spec.keys()]))].filter((key) => key !== "name");
  const rows = keys.map((key) => [key, ...specs.map((spec) => spec.get(key) ?? "null")]).filter(([, ...values]) => new Set(values).size > 1);
  return rows.length ? table(["Key", ...jobs.map((job) => jobLink(job.id, title(job)))], rows) : h("p.soft", "The specs are the same.");
}

export function comparePage(ids) {
  const [curves, axis, differing] = [ids.map(() => new Curve()), axisChoice(draw), h("")];
  const charts = Object.entries(SERIES).map(([key, name]) => [key, new Chart(name, { wide: key === "loss" })]);
  let jobs = [];

  function draw() {
    const names = jobs.map((job) => (jobs.filter((other) => title(other) === title(job)).length > 1 ? job.id : title(job)));
    for (const [key, chart] of charts) {
      const traces = curves.map((curve, index) => line(key === "val_loss" ? curve.validations : curve.records, axis.value, key, names[index], COLOURS[index % COLOURS.length]));
      chart.draw(traces, { x: { uirevision: axis.value }, y: SCALES[key], showlegend: key === "loss" });
    }
  }

  async function refresh() {
    jobs = await Promise.all(ids.map((id) => call(jobPath(id))));
    const changes = await Promise.all(jobs.map((job, index) => curves[index].update(job)));
    fill(differing, differences(jobs));
    if (changes.includes(true)) draw();
  }

  const heading = h(".row", h("h1", `Compare ${ids.length} jobs`), h("span.rest", axis));
  return { parts: [heading, card("Differences between the specs", differing), h(".charts", charts.map(([, chart]) => chart.element))], refresh };
}
