// Plotly, in the dashboard's look.

import { h } from "./dom.js";

export const COLOURS = ["#2457c5", "#d9730d", "#17753f", "#a3399b", "#0e8a9a", "#b4232a", "#6b5bd2", "#5d6878"];
export const AXES = { step: "Step", consumed_tokens: "Tokens" };
export const SCALES = { loss_scale: { type: "log" }, moe_drop_rate: { tickformat: ".0%", rangemode: "tozero" }, lr: { exponentformat: "e" } };

const CONFIG = { responsive: true, displayModeBar: false };
const GRID = { gridcolor: "#edf0f4", zeroline: false, automargin: true, ticklabelstandoff: 4 };

// Its megabytes load while a page fetches its data, and only once a page has a chart.
let library;
function loadPlotly() {
  library ??= new Promise((onload, onerror) => document.head.append(h("script", { src: "static/plotly.min.js", onload, onerror })));
  library.catch(() => (library = undefined));
  return library;
}

// Plotly reads tags in names.
export const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export class Chart {
  constructor(name, { wide = false, onclick } = {}) {
    loadPlotly();
    this.plot = h(".plot");
    this.element = h(wide ? "section.card.wide" : "section.card", { hidden: true }, h("h2", name), this.plot);
    // Plotly's own click needs a hover before it, which each redraw of a live chart forgets.
    this.plot.onclick = ({ target, clientX }) => target.matches(".nsewdrag") && onclick?.(this.#stepAt(clientX, target));
  }

  #stepAt(pixel, area) {
    const [{ left, width }, [from, to]] = [area.getBoundingClientRect(), this.plot.layout.xaxis.range];
    const [{ x, customdata }, wanted] = [this.plot.data[0], from + ((to - from) * (pixel - left)) / width];
    const distances = x.map((value) => Math.abs(value - wanted));
    return customdata[distances.indexOf(Math.min(...distances))];
  }

  // A chart with nothing to show is hidden.
  async draw(traces, { x = {}, y = {}, ...layout } = {}) {
    this.element.hidden = !traces.some((trace) => trace.y.length);
    await loadPlotly();
    if (this.element.hidden || !this.plot.isConnected) return;
    Plotly.react(this.plot, traces, {
      margin: { l: 56, r: 10, t: traces.length > 1 ? 42 : 6, b: 28 },  // one that has to grow draws the chart again
      font: { family: "system-ui, sans-serif", size: 11, color: "#5d6878" },
      xaxis: { ...GRID, ...x },
      yaxis: { ...GRID, exponentformat: "SI", ...y },
      showlegend: traces.length > 1,
      legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
      hovermode: "x",
      uirevision: x.uirevision ?? "kept",
      ...layout,
    }, CONFIG);
  }
}

export function line(records, axis, key, name, colour = COLOURS[0], extra = {}) {
  const shown = records.filter((record) => key in record);
  return {
    x: shown.map((record) => record[axis]),
    y: shown.map((record) => record[key]),
    customdata: shown.map((record) => record.step),
    name: plain(name),
    mode: shown.length < 2 ? "markers" : "lines",
    line: { color: colour, width: 1.6, shape: key === "global_batch_size" ? "vh" : "linear" },
    hovertemplate: "%{y:.5~g}<extra></extra>",
    ...extra,
  };
}

export function axisChoice(onchange) {
  const options = Object.entries(AXES).map(([value, name]) => h("option", { value }, `By ${name.toLowerCase()}`));
  return h("select", { onchange, ariaLabel: "Horizontal axis" }, options);
}

export function forgetCharts(root) {
  root.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
}
