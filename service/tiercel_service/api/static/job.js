// One job: its curves, its routing, its text and its log.

import { actions, showSamples } from "./actions.js";
import { call, jobPath } from "./api.js";
import { Chart, COLOURS, SCALES, axisChoice, line } from "./charts.js";
import { Curve } from "./curve.js";
import { badge, card, decimal, figure, fill, h, jobLink, short, title, when, whole } from "./dom.js";
import { Routing } from "./routing.js";

const LOG_BYTES = 20000;
const SERIES = {
  global_batch_size: "Global batch size",
  consumed_samples: "Consumed samples",
  lr: "Learning rate",
  grad_norm: "Gradient norm",
  tokens_per_second: "Tokens per second",
  loss_scale: "Loss scale",
  moe_drop_rate: "Drop rate",
};
const MARKS = {
  checkpoint: { name: "checkpoint", symbol: "line-ns-open", color: "#5d6878" },
  restart: { name: "restart", symbol: "triangle-up", color: "#a3399b" },
  spike: { name: "spike", symbol: "x", color: "#b4232a" },
};

function markTraces(curve, axis) {
  return Object.entries(MARKS).flatMap(([kind, { name, ...marker }]) => {
    const steps = curve.marks.filter((mark) => mark.kind === kind && mark.step).map((mark) => mark.step);
    const trace = { x: steps.map((step) => curve.place(step, axis)), y: steps.map(() => 0.03), customdata: steps, yaxis: "y2" };
    return steps.length ? [{ ...trace, name, mode: "markers", marker: { ...marker, size: 9 }, hovertemplate: `${name}<extra></extra>` }] : [];
  });
}

export function jobPage(id) {
  const [heading, buttons, facts, figures, log, spec] = [h(".row"), h(".row.rest"), h("p.soft"), h(".figures"), h("pre"), h("pre")];
  const [reason, nothing] = [h("p", { hidden: true }), h(".card.empty", { hidden: true }, "No steps yet.")];
  const [curve, routing, axis] = [new Curve(), new Routing(id), axisChoice(draw)];
  const onclick = (step) => showSamples(id, step);
  const loss = new Chart("Loss", { wide: true, onclick });
  const others = Object.entries(SERIES).map(([key, name]) => [key, new Chart(name, { onclick })]);
  const tools = h(".row", { hidden: true }, h("span.soft", "Click a step to read its samples."), h("span.rest", axis));

  function draw() {
    const x = { uirevision: axis.value };
    const validated = line(curve.validations, axis.value, "val_loss", "validation", COLOURS[1], { mode: curve.validations.length < 60 ? "lines+markers" : "lines" });
    const traces = [line(curve.records, axis.value, "loss", "training"), validated, ...markTraces(curve, axis.value)];
    loss.draw(curve.records.length ? traces : [], { x, yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } });
    for (const [key, chart] of others) chart.draw([line(curve.records, axis.value, key, key)], { x, y: SCALES[key] });
  }

  function describe(job) {
    fill(heading, h("h1", title(job)), badge(job));
    fill(buttons, actions(job));
    fill(facts, `${job.id} · ${job.owner} · submitted ${when(job.created_at)}`, job.parent && [" · branch of ", jobLink(job.parent, job.parent), ` at step ${job.parent_step}`]);
    Object.assign(reason, { hidden: !job.reason, textContent: job.reason, className: job.state === "failed" ? "notice bad" : "notice" });
    fill(figures,
      figure("Step", `${short(job.step)} of ${short(job.total_steps)}`),
      figure("Loss", decimal(job.loss)),
      figure("Validation loss", decimal(curve.validations.at(-1)?.val_loss)),
      figure("Global batch size", whole(job.global_batch_size)),
      figure("Consumed samples", whole(job.consumed_samples)),
      figure("Tokens per second", short(job.tokens_per_second)),
    );
    fill(spec, JSON.stringify(job.spec, null, 2));
    [nothing.hidden, tools.hidden] = [curve.records.length > 0, !curve.records.length];
  }

  async function refresh() {
    const job = await call(jobPath(id));
    const [hasChanged, text] = await Promise.all([curve.update(job), call(jobPath(id, `/logs?tail=${LOG_BYTES}`))]);
    describe(job);
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
    fill(log, text || "Nothing has been printed yet.");
    if (follows) log.scrollTop = log.scrollHeight;
    if (hasChanged) {
      draw();
      await routing.update(job, curve.validations.at(-1));
    }
  }

  const charts = h(".charts", loss.element, others.map(([, chart]) => chart.element), routing.parts);
  const parts = [h(".row", heading, buttons), facts, reason, figures, nothing, tools, charts, h(".halves", card("Log", log), card("Spec", spec))];
  return { parts, refresh };
}
