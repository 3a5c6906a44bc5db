// A job's metrics as the page holds them: in buckets over all steps, and in finer buckets for the zoomed range.

import { call, jobPath, withQuery } from "./api.js";

const POINTS = 1000;
// The API sends each bucket (under the key `stretches`) as an array, and each metric's statistics in it as another.
const [STEP, TOKENS, METRICS] = [1, 2, 3]; // positions in a bucket; STEP is its last
const [MIDDLE, MEAN, LOW, LOW_STEP, HIGH, HIGH_STEP] = [1, 2, 3, 4, 5, 6]; // positions in a metric's statistics

// Interpolate linearly: given `value` in coordinate `from` (0 or 1) of `pairs`, return the other coordinate. The pairs
// ascend in both. Beyond their ends, the nearest segment is extended.
function interpolate(pairs, from, value) {
  let [low, high] = [0, pairs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (pairs[middle][from] < value) low = middle;
    else high = middle;
  }
  const [before, after] = [pairs[low], pairs[high]];
  const to = 1 - from;
  return before[to] + ((after[to] - before[to]) * (value - before[from])) / (after[from] - before[from] || 1);
}

// One job's bucketed metrics from /trends, with the marks, phases and validations from /history.
export class Curve {
  marks = [];
  phases = [];
  validations = [];
  #overview = { width: 1, stretches: [] };
  #detail = null;
  #tokens = [[0, 0]];
  #seen = "";

  constructor(id) {
    this.id = id;
  }

  #read(steps = {}) {
    return call(withQuery(jobPath(this.id, "/trends"), { points: POINTS, ...steps }));
  }

  // Fetch the curve again if the job has moved on, and return whether it has.
  async update(job) {
    const now = [job.step, job.attempt, job.state, job.global_batch_size].join();
    if (now === this.#seen) return false;
    const [overview, history] = await Promise.all([this.#read(), call(jobPath(this.id, "/history"))]);
    Object.assign(this, history);
    this.#overview = overview;
    this.#seen = now;
    this.focus(this.#detail);
    return true;
  }

  // Fetch finer buckets for a range of the horizontal axis. Returns null if there is no range.
  detail(range, axis) {
    if (!range) return null;
    const [first, last] = range.map((x) => this.stepAt(x, axis));
    return this.#read({ from_step: Math.max(1, Math.floor(first)), to_step: Math.max(1, Math.ceil(last)) });
  }

  // Show the buckets that `detail` fetched, or with null those of the whole run.
  focus(detail) {
    this.#detail = detail;
    const known = new Map(
      [...this.#overview.stretches, ...(detail?.stretches ?? [])].map((each) => [each[STEP], each[TOKENS]]),
    );
    this.#tokens = [[0, 0], ...[...known].sort(([a], [b]) => a - b)];
  }

  // The number of steps in each bucket that is shown.
  get width() {
    return (this.#detail ?? this.#overview).width;
  }
  get lastStep() {
    return this.#overview.stretches.at(-1)?.[STEP] ?? 0;
  }
  get metrics() {
    return new Set(this.#overview.stretches.flatMap((each) => Object.keys(each[METRICS])));
  }

  // Convert a step to a position on the horizontal axis.
  xAt(step, axis) {
    return axis === "step" ? step : interpolate(this.#tokens, 0, step);
  }

  // Convert a position on the horizontal axis to a step, which may be fractional.
  stepAt(x, axis) {
    return axis === "step" ? x : interpolate(this.#tokens, 1, x);
  }

  // List the mean, the lowest and the highest point of each bucket that has the metric.
  points(metric) {
    const buckets = (this.#detail ?? this.#overview).stretches.map((each) => each[METRICS][metric]).filter(Boolean);
    return buckets.map((stats) => ({
      mean: { step: stats[MIDDLE], value: stats[MEAN] },
      low: { step: stats[LOW_STEP], value: stats[LOW] },
      high: { step: stats[HIGH_STEP], value: stats[HIGH] },
    }));
  }
}

// Find the point that stands out most, up or down, from the buckets on both sides of it. Returns null if none does.
export function largestSpike(points) {
  const candidates = points.slice(1, -1).flatMap(({ low, high }, index) => {
    const [before, after] = [points[index], points[index + 2]];
    return [
      { size: high.value - Math.max(before.high.value, after.high.value), point: high },
      { size: Math.min(before.low.value, after.low.value) - low.value, point: low },
    ];
  });
  return candidates.reduce((best, each) => (each.size > best.size ? each : best), { size: 0, point: null }).point;
}
