// Charts that share an axis, a zoom and a chosen step.

import { Chart, plain, swatch } from "./charts.js";
import { largestSpike } from "./curve.js";
import { button, fill, h, latest } from "./dom.js";
import { MARKS, markTraces, tracesOf } from "./series.js";
import { whole } from "./words.js";

const [ZOOM, FEWEST_STEPS, REACH_PX] = [8, 8, 10];
const rule = (x, line) => ({ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line });

// The step whose stalk, from its stretch's mean to itself, is nearest. Among those within reach, a long one wins.
function nearestStep(lines, axis, offsets) {
  let best = { distance: Infinity };
  for (const { curve, metric } of lines) {
    for (const { mean, low, high } of curve.points(metric)) {
      for (const { step, value } of [low, high]) {
        const x = curve.place(step, axis);
        const [[aside, tip], [, foot]] = [offsets(x, value), offsets(x, mean.value)];
        const above = tip * foot < 0 ? 0 : Math.min(Math.abs(tip), Math.abs(foot));
        const distance = Math.abs(aside) > REACH_PX ? 1e4 + Math.abs(aside) : Math.abs(aside) + (above - Math.abs(tip - foot)) / 8;
        if (distance < best.distance) best = { distance, step };
      }
    }
  }
  return best.step;
}

export class Board {
  curves = [];
  #range = null;
  #axis = h("select", { ariaLabel: "Horizontal axis" }, h("option", { value: "step" }, "By step"), h("option", { value: "consumed_tokens" }, "By tokens"));
  #step = h("input.number", { type: "number", min: 1, required: true });
  #hint = h("p.soft.small");
  #charts;
  #draws = 0;

  // `lines` gives those of a series. For a single job, `open` shows a step, and `marks` gives those of the first chart.
  constructor(series, lines, { open, marks = () => [] } = {}) {
    Object.assign(this, { lines, marks });
    this.#charts = series.map((each) => {
      const tools = h("button.rest.slight", { ariaLabel: `Largest spike of ${each.name}`, onclick: () => this.#chooseSpike(each) }, "Largest spike");
      const pick = (offsets) => this.#choose(nearestStep(lines(each), this.#axis.value, offsets));
      return [each, new Chart(each.name, { wide: each.wide, tools: open && tools, pick, zoom: (range) => this.#show(range) })];
    });
    this.#axis.onchange = () => this.#show(null);
    this.#step.onchange = () => this.draw();
    const onsubmit = (event) => {
      event.preventDefault();
      open ? open(this.#step.valueAsNumber) : this.#zoomBy(1 / ZOOM);
    };
    const zooms = [button("Zoom in", () => this.#zoomBy(1 / ZOOM)), button("Zoom out", () => this.#zoomBy(ZOOM)), button("All", () => this.#show(null))];
    this.tools = h("form.row.tools", { hidden: true, onsubmit }, h("label.inline", "Step", this.#step), open && h("button.main", "Read its text"), h(".row.rest", zooms, this.#axis));
    this.grid = h(".charts", this.#charts.map(([, chart]) => chart.element));
    this.element = h(".stack", this.tools, this.#hint, this.grid);
  }

  set totalSteps(steps) { this.#step.max = steps; }

  #choose(step) {
    if (step) this.#step.value = step;
    this.draw();
  }

  #chooseSpike(series) {
    this.#choose(largestSpike(this.lines(series)[0].curve.points(this.lines(series)[0].metric))?.step);
    this.#step.focus({ preventScroll: true });
  }

  // Around the chosen step, or else the middle.
  #zoomBy(factor) {
    const [axis, first] = [this.#axis.value, this.curves.find((curve) => curve.lastStep)];
    if (!first) return;
    const end = Math.max(...this.curves.map((curve) => curve.place(curve.lastStep, axis) || 0));
    const [from, to] = this.#range ?? [0, end];
    const middle = this.#step.value ? first.place(this.#step.valueAsNumber, axis) : (from + to) / 2;
    const width = Math.max((to - from) * factor, (FEWEST_STEPS * end) / first.lastStep);
    const left = Math.max(0, Math.min(middle - width / 2, end - width));
    this.#show(width >= end ? null : [left, left + width]);
  }

  #show(range) {
    this.#range = range;
    this.#reload();
  }

  #details = () => Promise.all(this.curves.map(async (curve) => [curve, await curve.detail(this.#range, this.#axis.value)]));
  #reload = latest(this.#details, (details) => {
    for (const [curve, detail] of details ?? this.curves.map((curve) => [curve, null])) curve.focus(detail);
    this.draw();
  });

  // After its curves have changed.
  async update() {
    this.#range ? this.#reload() : await this.draw();
  }

  async draw() {
    const turn = ++this.#draws;
    const [axis, [first]] = [this.#axis.value, this.curves.filter((curve) => curve.lastStep)];
    this.element.hidden = this.tools.hidden = !first;
    if (!first) return;
    const width = Math.max(...this.curves.map((curve) => curve.width));
    const detail = width > 1 ? `Each line is the mean of ${whole(width)} steps, in a band from their lowest to their highest.` : "Every step is drawn.";
    fill(this.#hint, `${detail} Click to choose a step, drag to zoom, and click twice to see all.`);
    const phases = this.curves.length === 1 && first.phases.length > 1 ? first.phases.filter((phase) => phase.from_step <= first.lastStep) : [];
    const start = (phase) => first.place(phase.from_step - 0.5, axis);
    const shapes = phases.slice(1).map((phase) => rule(start(phase), { color: "#5d6878", width: 1, dash: "dot" }));
    if (this.#step.value && this.#step.valueAsNumber <= first.lastStep) shapes.push(rule(first.place(this.#step.valueAsNumber, axis), { color: "#1b243055", width: 1 }));
    const annotations = phases.map((phase) => ({ x: start(phase), y: 1, yref: "paper", xanchor: "left", yanchor: "top", showarrow: false, text: plain(`phase ${phase.phase}`.slice(0, 30)) }));
    for (const [index, [series, chart]] of this.#charts.entries()) {
      const [lines, marks] = [this.lines(series), index ? [] : this.marks()];
      const traces = [...lines.flatMap((each) => tracesOf(each, axis, series.shape)), ...markTraces(marks, first, axis)];
      const named = lines.filter((each) => each.label).map(({ colour, label }) => h("span", swatch(colour), label));
      fill(chart.legend, named, [...new Set(marks.map((mark) => mark.kind))].map((kind) => h("span", swatch(MARKS[kind].color, MARKS[kind].sign), kind)));
      const x = this.#range && traces.length ? { range: [...this.#range] } : {};
      const extras = index ? {} : { annotations, yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } };
      await chart.draw(traces, { x, y: series.y, shapes, ...extras });
      if (turn !== this.#draws) return;
    }
  }
}
