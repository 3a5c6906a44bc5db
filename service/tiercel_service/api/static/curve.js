// A job's curve as the page holds it: in stretches over all steps, and in finer ones where the reader has zoomed.

import { call, jobPath, withQuery } from "./api.js";

const POINTS = 1000;
const [MIDDLE, MEAN, LOW, LOW_STEP, HIGH, HIGH_STEP] = [1, 2, 3, 4, 5, 6];  // in a metric's spread
const [STEP, TOKENS, METRICS] = [1, 2, 3];  // in a stretch

// `pairs` ascend in both coordinates. Beyond their ends, the nearest line goes on.
function interpolate(pairs, from, value) {
  let [low, high] = [0, pairs.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    pairs[middle][from] < value ? (low = middle) : (high = middle);
  }
  const [before, after] = [pairs[low], pairs[high]];
  return before[1 - from] + ((after[1 - from] - before[1 - from]) * (value - before[from])) / (after[from] - before[from] || 1);
}

export class Curve {
  marks = [];
  phases = [];
  validations = [];
  #whole = { width: 1, stretches: [] };
  #detail = null;
  #tokens = [[0, 0]];
  #seen = "";

  constructor(id) {
    this.id = id;
  }

  #read(steps = {}) {
    return call(withQuery(jobPath(this.id, "/trends"), { points: POINTS, ...steps }));
  }

  // Gives whether anything has changed.
  async update(job) {
    const now = [job.step, job.attempt, job.state, job.global_batch_size].join();
    if (now === this.#seen) return false;
    const [whole, history] = await Promise.all([this.#read(), call(jobPath(this.id, "/history"))]);
    Object.assign(this, history);
    [this.#whole, this.#seen] = [whole, now];
    this.focus(this.#detail);
    return true;
  }

  detail(range, axis) {
    if (!range) return null;
    const [first, last] = range.map((x) => this.stepAt(x, axis));
    return this.#read({ from_step: Math.max(1, Math.floor(first)), to_step: Math.max(1, Math.ceil(last)) });
  }

  focus(detail) {
    this.#detail = detail;
    const known = new Map([...this.#whole.stretches, ...(detail?.stretches ?? [])].map((each) => [each[STEP], each[TOKENS]]));
    this.#tokens = [[0, 0], ...[...known].sort(([a], [b]) => a - b)];
  }

  get width() { return (this.#detail ?? this.#whole).width; }
  get lastStep() { return this.#whole.stretches.at(-1)?.[STEP] ?? 0; }
  get metrics() { return new Set(this.#whole.stretches.flatMap((each) => Object.keys(each[METRICS]))); }

  place(step, axis) { return axis === "step" ? step : interpolate(this.#tokens, 0, step); }
  stepAt(x, axis) { return axis === "step" ? x : interpolate(this.#tokens, 1, x); }

  // For each stretch that has the metric: its mean, and its lowest and highest step.
  points(metric) {
    const spreads = (this.#detail ?? this.#whole).stretches.map((each) => each[METRICS][metric]).filter(Boolean);
    return spreads.map((spread) => ({
      mean: { step: spread[MIDDLE], value: spread[MEAN] },
      low: { step: spread[LOW_STEP], value: spread[LOW] },
      high: { step: spread[HIGH_STEP], value: spread[HIGH] },
    }));
  }
}

// The step that stands out most from the stretches on both sides of it.
export function largestSpike(points) {
  const rises = points.slice(1, -1).flatMap(({ low, high }, index) => {
    const [before, after] = [points[index], points[index + 2]];
    return [[high.value - Math.max(before.high.value, after.high.value), high], [Math.min(before.low.value, after.low.value) - low.value, low]];
  });
  return rises.reduce((best, each) => (each[0] > best[0] ? each : best), [0, null])[1];
}
