// The list of sweeps, and one sweep with its jobs ranked.

import { mayResume } from "./actions.js";
import { call, post, session, withQuery } from "./api.js";
import { COLOURS } from "./charts.js";
import { Comparison } from "./compare.js";
import { button, fill, h, keyed, link, notices, openForm, showError, table } from "./dom.js";
import { badge, dateTime, decimal, hasEnded, integer, progress, valueText } from "./words.js";

// Build the page that lists the sweeps.
export function sweepsPage() {
  const list = h(".card");
  const paging = h(".row");
  const cursors = history.state?.cursors ?? [];
  const row = ({ id, grid, jobs, ranking, owner, created_at }) =>
    keyed(id, [
      [link("sweeps", id), h(".soft.small", Object.keys(grid).join(", "))],
      `${jobs.filter(hasEnded).length} of ${jobs.length}`,
      decimal(ranking?.val_loss[jobs[0].id]),
      owner,
      dateTime(created_at),
    ]);

  const remember = () => history.replaceState({ ...history.state, cursors }, "");

  function newer() {
    cursors.pop();
    remember();
  }

  function older(next) {
    if (cursors.at(-1) !== next) cursors.push(next);
    remember();
  }

  async function refresh() {
    const { sweeps, next } = await call(withQuery("sweeps", { after: cursors.at(-1) }));
    const nothing = h(
      "p.empty",
      "No sweeps yet. Start one with ",
      h("code", "tiercel sweep job.yaml --grid optimizer.lr=1e-3,3e-3"),
      ".",
    );
    fill(
      list,
      sweeps.length
        ? table("Sweeps", ["Sweep", "Ended", "Best validation loss", "Owner?", "Submitted?"], sweeps.map(row))
        : nothing,
    );
    fill(
      paging,
      (cursors.length > 0 || next) && [
        button("Newer", newer, cursors.length),
        button("Older", () => older(next), next),
      ],
    );
  }

  return { parts: [h("h1", "Sweeps"), list, paging], refresh };
}

function sweepActions(path, sweep) {
  const paused = sweep.jobs.filter((job) => job.state === "paused");
  const cancel = () =>
    openForm("Cancel this sweep?", "Cancel its jobs", h("p", "They save first, and cannot be resumed."), () =>
      post(`${path}/cancel`),
    );
  return (
    session.mayChange(sweep) && [
      button(
        "Pause",
        () => post(`${path}/pause`).catch(showError),
        sweep.jobs.some((job) => ["queued", "starting", "running"].includes(job.state)),
      ),
      button("Resume", () => post(`${path}/resume`).catch(showError), paused.some(mayResume)),
      button("Cancel", cancel, !sweep.jobs.every(hasEnded)),
    ]
  );
}

// Build the page of one sweep: its ranking and its jobs' curves.
export function sweepPage(id) {
  const path = `sweeps/${encodeURIComponent(id)}`;
  const comparison = new Comparison();
  const buttons = h(".row.rest");
  const facts = h("p.soft");
  const remarks = h(".stack");
  const ranking = h(".card");

  async function refresh() {
    const sweep = await call(path);
    const { jobs, points, grid } = sweep;
    await comparison.update(jobs);
    fill(buttons, sweepActions(path, sweep));
    fill(
      facts,
      `${sweep.owner} · submitted ${dateTime(sweep.created_at)}`,
      sweep.parent && [" · from ", link("jobs", sweep.parent), ` at step ${integer(sweep.parent_step)}`],
    );
    const losses = sweep.ranking?.val_loss ?? {};
    fill(
      remarks,
      notices([
        ...sweep.warnings,
        ...(sweep.why_unranked && jobs.some((job) => job.val_loss != null)
          ? [`There is no ranking: ${sweep.why_unranked}.`]
          : []),
        ...(jobs.length > COLOURS.length ? [`Only the first ${COLOURS.length} are drawn.`] : []),
      ]),
    );
    const rows = jobs.map((job, place) =>
      keyed(job.id, [
        h(".cut", job.id in losses ? `${place + 1}` : "–", " ", comparison.swatch(job)),
        link("jobs", job.id, Object.values(points[job.id]).map(valueText).join(", ")),
        decimal(losses[job.id]),
        badge(job),
        progress(job),
      ]),
    );
    const at =
      sweep.ranking &&
      h("p.soft.small", `Ranked on one held-out set, at ${integer(sweep.ranking.consumed_tokens)} tokens.`);
    fill(
      ranking,
      table(
        "Jobs, best first",
        ["Rank", h("span", Object.keys(grid).join(", ")), "Validation loss", "State", "Steps?"],
        rows,
      ),
      at,
    );
  }

  return { parts: [h(".row", h("h1", id), buttons), facts, remarks, ranking, comparison.board.element], refresh };
}
