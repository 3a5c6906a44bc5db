// One job: its curves, its routing, its checkpoints and its log.

import { actions, nextSteps } from "./actions.js";
import { call, jobPath } from "./api.js";
import { Board } from "./board.js";
import { checkpointTable, isMilestone } from "./checkpoints.js";
import { Curve } from "./curve.js";
import { card, figure, fill, h, link, notices, table } from "./dom.js";
import { Routing } from "./experts.js";
import { showSamples } from "./samples.js";
import { SERIES, linesOf } from "./series.js";
import {
  amount,
  badge,
  dateTime,
  decimal,
  duration,
  integer,
  percent,
  price,
  priceField,
  short,
  stalledSeconds,
  title,
  valueText,
} from "./words.js";

const LOG_BYTES = 20000;
const STORE_EVERY_MS = 5000;
const STORE_WAIT_MS = 1000;

// Build the line that says whose job it is, and where it came from.
function facts(job) {
  const origin = job.parent && [" · branch of ", link("jobs", job.parent), ` at step ${integer(job.parent_step)}`];
  return [
    `${job.id} · ${job.owner} · submitted ${dateTime(job.created_at)}`,
    origin,
    job.sweep && [" · in ", link("sweeps", job.sweep)],
  ];
}

// Build the notices about a job: why it failed, or else its reason, any stall and its warnings.
function statusNotices(job, checkpoints) {
  if (job.state === "failed")
    return h(
      ".notice.bad.stack",
      h("h2", "Why it failed"),
      h("p", job.reason),
      h("h2", "What to do next"),
      nextSteps(job, checkpoints),
    );
  const stall =
    stalledSeconds(job) &&
    `No step for ${duration(stalledSeconds(job))}. It may be validating or saving; workers that make no progress for ${duration(job.spec.train.stall_timeout_s)} are replaced.`;
  return notices(
    [
      job.reason,
      job.held_by && `The admin ${job.held_by} paused it, so only an admin can resume it.`,
      stall,
      ...job.warnings,
    ].filter(Boolean),
  );
}

function figures(job, curve) {
  const hoursLeft = (job.seconds_left * job.workers) / 3600;
  const spent = (perHour, name) =>
    figure(
      name,
      amount(perHour * job.worker_hours),
      job.seconds_left != null && `about ${amount(perHour * (job.worker_hours + hoursLeft))} in all`,
    );
  const isNotFinite =
    job.loss == null && job.step > 0 && curve.points("not_finite").at(-1)?.high.step >= job.step - curve.width + 1;
  return [
    figure("Step", integer(job.step), `of ${integer(job.total_steps)}`),
    figure("Loss", isNotFinite ? "not finite" : decimal(job.loss)),
    figure("Validation loss", decimal(job.val_loss)),
    figure("Global batch size", integer(job.global_batch_size), `${integer(job.consumed_samples)} samples so far`),
    figure("Tokens per second", short(job.tokens_per_second)),
    figure("Goodput", percent(job.goodput), job.goodput != null && "of its workers' time"),
    figure("Time left", duration(job.seconds_left), job.seconds_left != null && "as an estimate"),
    price() ? spent(price(), "Cost") : spent(1, "Worker-hours"),
  ];
}

// List the marks on the loss chart: checkpoints, restarts, spikes, steps that were not finite, and a stall.
function marksOf(job, curve, checkpoints) {
  return [
    ...checkpoints.map((each) => ({ kind: isMilestone(each) ? "milestone" : "checkpoint", step: each.step })),
    ...curve.marks.filter((mark) => mark.kind !== "checkpoint"),
    ...curve.points("not_finite").map(({ low }) => ({ kind: "not finite", step: low.step })),
    ...(stalledSeconds(job) ? [{ kind: "no steps since", step: job.step }] : []),
  ];
}

function changeTable(changes) {
  const detail = (change) =>
    Object.entries(change.detail)
      .map(([key, value]) => `${key} ${valueText(value)}`)
      .join(", ");
  const rows = changes.map((change) => [
    dateTime(change.time),
    change.user,
    [change.action, h(".soft.small", detail(change))],
  ]);
  return rows.length ? table("Changes", ["When", "Who", "What"], rows) : h("p.soft", "None has been recorded.");
}

// Build the page of one job.
export function jobPage(id) {
  const heading = h(".row");
  const buttons = h(".row.rest");
  const origin = h("p.soft");
  const state = h(".stack");
  const numbers = h(".figures");
  const saved = h("");
  const changed = h("");
  const [log, spec] = ["Log", "Spec"].map((ariaLabel) => h("pre", { tabIndex: 0, role: "region", ariaLabel }));
  const curve = new Curve(id);
  const routing = new Routing(id);
  const nothing = h(".card.empty", { hidden: true }, "No steps yet.");
  const board = new Board(SERIES, (series) => linesOf(series, curve), {
    open: (step) => showSamples(id, step, job.total_steps),
    marks: () => marksOf(job, curve, checkpoints ?? []),
  });
  let job = null;
  let checkpoints = null;
  let askedAt = -Infinity;
  let drawn = "";
  board.curves = [curve];
  board.grid.append(...routing.parts);

  function describe() {
    board.totalSteps = job.total_steps;
    fill(heading, h("h1", title(job)), badge(job));
    fill(buttons, actions(job, checkpoints ?? []));
    fill(origin, facts(job));
    fill(state, statusNotices(job, checkpoints));
    fill(numbers, figures(job, curve));
    fill(spec, JSON.stringify(job.spec, null, 2));
    nothing.hidden = curve.lastStep > 0;
  }

  function showCheckpoints(found) {
    checkpoints = found;
    fill(saved, checkpointTable(job, checkpoints, showCheckpoints));
  }

  // Fetch the checkpoints, the log and the changes. This is done less often than the rest, because an object store
  // charges for each request, and one that is unreachable must not hold up the curves.
  async function readStore() {
    askedAt = Infinity;
    const [found, text] = await Promise.allSettled([
      call(jobPath(id, "/checkpoints")),
      call(jobPath(id, `/logs?tail=${LOG_BYTES}`)),
    ]);
    askedAt = performance.now();
    if (found.reason) fill(saved, h("p.notice.bad", found.reason.message));
    else showCheckpoints(found.value.checkpoints);
    const follows = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
    if (!text.reason) fill(log, text.value || "Nothing has been printed yet.");
    if (follows) log.scrollTop = log.scrollHeight;
    fill(changed, changeTable((await call(jobPath(id, "/changes"))).changes));
  }

  async function refresh() {
    const before = job?.state;
    job = await call(jobPath(id));
    const isDue = before !== job.state || performance.now() - askedAt > STORE_EVERY_MS;
    const asked = isDue && Promise.race([readStore(), new Promise((resolve) => setTimeout(resolve, STORE_WAIT_MS))]);
    const [hasChanged] = await Promise.all([curve.update(job), asked]);
    describe();
    const marks = JSON.stringify(board.marks());
    if (!hasChanged && marks === drawn) return;
    drawn = "";
    await board.update();
    await routing.update(job, curve.validations.at(-1));
    drawn = marks;
  }

  const parts = [
    h(".row", heading, buttons),
    state,
    origin,
    numbers,
    h(
      ".row",
      h(
        ".rest",
        priceField(() => job && describe()),
      ),
    ),
    nothing,
    board.element,
  ];
  return {
    parts: [
      ...parts,
      h(".halves", card("Checkpoints", saved), card("Changes", changed), card("Log", log), card("Spec", spec)),
    ],
    refresh,
  };
}
