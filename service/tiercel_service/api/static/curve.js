// A job's curve as the page holds it: thinned by the service, and extended as the job goes on.

import { call, jobPath } from "./api.js";

const POINTS = 1000;

export class Curve {
  records = [];
  validations = [];
  marks = [];
  #seen = {};

  // Gives whether anything has changed.
  async update(job) {
    const { step, attempt, state } = this.#seen;
    if (step === job.step && attempt === job.attempt && state === job.state) return false;
    const extends_ = attempt === job.attempt && state === job.state && this.records.length < 1.5 * POINTS;
    const after = (extends_ && this.records.at(-1)?.step) || 0;
    const [page, history] = await Promise.all([
      call(jobPath(job.id, `/metrics?max_points=${POINTS}&after=${after}`)),
      call(jobPath(job.id, "/history")),
    ]);
    this.records = after ? [...this.records, ...page.metrics] : page.metrics;
    Object.assign(this, history);
    this.#seen = job;
    return true;
  }

  // Where a step lies on an axis, between the records that are held.
  place(step, axis) {
    const index = this.records.findIndex((record) => record.step >= step);
    if (axis === "step" || index < 1) return axis === "step" ? step : this.records.at(index)?.[axis];
    const [before, after] = [this.records[index - 1], this.records[index]];
    return before[axis] + ((after[axis] - before[axis]) * (step - before.step)) / (after.step - before.step);
  }
}
