// Plotly charts, in the dashboard's style.

import { pageSignal } from "./api.js";
import { watched } from "./banner.js";
import { h } from "./dom.js";

export const COLOURS = [
  "#2457c5",
  "#d9730d",
  "#17753f",
  "#a3399b",
  "#0e8a9a",
  "#b4232a",
  "#6b5bd2",
  "#5d6878",
  "#8a5a00",
  "#e0569b",
  "#7a9a01",
  "#1b2430",
];

const CONFIG = { responsive: true, displayModeBar: false, doubleClick: false, showTips: false };
const GRID = { gridcolor: "#edf0f4", zeroline: false, ticklabelstandoff: 4 };
const LOAD_TIMEOUT_MS = 30000;
const TAP_PX = 8;
const DOUBLE_TAP_MS = 450;

// Plotly is several megabytes, so it is run only once a page has a chart, while that page fetches its data.
let library;
let tries = 0;
function loadPlotly() {
  if (library) return library;
  const loading = new Promise((onload, reject) => {
    const onerror = () => reject(Object.assign(new Error("the charts cannot be loaded"), { status: null }));
    setTimeout(onerror, LOAD_TIMEOUT_MS);
    // A browser would make a second request for one address wait for the first.
    const src = `static/plotly.min.js${tries++ ? `?try=${tries}` : ""}`;
    document.head.append(h("script", { src, onload, onerror }));
  });
  library = watched(loading);
  library.catch(() => (library = undefined));
  return library;
}

// Escape text for Plotly, which reads HTML tags in names.
export const escapeHtml = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Give a constant a range of its own size. Plotly's, 1 to either side, would draw a learning rate as zero.
function rangeIfConstant(traces, { type }) {
  const [first, ...others] = traces.flatMap((trace) => trace.y);
  return !type && first > 0 && others.every((value) => value === first) ? { range: [0, 2 * first] } : {};
}

// A card with a title, one Plotly plot and a legend.
export class Chart {
  #tappedAt = -Infinity;
  #pick;
  #snap;
  #zoom;

  // On a tap, `pick` is called with a function that measures, in pixels, how far a point lies to the right of and above
  // the tap. Its `heightShare` is the tap's own height in the plot. `snap` is called likewise on a hover, and returns the
  // x whose tooltip to show, if any. `zoom` is called with the new range, or with null after a double tap.
  constructor(name, { wide = false, tools, pick, snap, zoom } = {}) {
    loadPlotly();
    this.plot = h(".plot", { role: "img", ariaLabel: `Chart: ${name}` });
    this.legend = h(".legend");
    this.element = h(
      wide ? "section.card.wide" : "section.card",
      { hidden: true },
      h(".row", h("h2", name), tools),
      this.plot,
      this.legend,
    );
    this.#pick = pick;
    this.#snap = snap;
    this.#zoom = zoom;
  }

  // Plotly's own clicks need a hover before them, which a finger lacks and each redraw of a live chart forgets.
  #awaitTap(down) {
    const ended = new AbortController();
    const options = { capture: true, signal: AbortSignal.any([ended.signal, pageSignal()]) };
    addEventListener("pointercancel", () => ended.abort(), options);
    addEventListener(
      "pointerup",
      (up) => {
        ended.abort();
        if (down.button || Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) > TAP_PX) return;
        const isDouble = up.timeStamp - this.#tappedAt < DOUBLE_TAP_MS;
        this.#tappedAt = isDouble ? -Infinity : up.timeStamp;
        if (isDouble) this.#zoom(null);
        else this.#pick(this.#offsetsFrom(down));
      },
      options,
    );
  }

  #offsetsFrom({ clientX, clientY }) {
    const { left, bottom, width, height } = this.plot.querySelector(".nsewdrag").getBoundingClientRect();
    const { xaxis, yaxis } = this.plot.layout;
    const share = ({ range: [from, to], type }, value) =>
      ((type === "log" ? Math.log10(value) : value) - from) / (to - from);
    const offsets = (x, y) => [left + width * share(xaxis, x) - clientX, clientY - bottom + height * share(yaxis, y)];
    return Object.assign(offsets, { heightShare: (bottom - clientY) / height });
  }

  // Show the tooltip that `snap` chooses, and cancel Plotly's own. A pixel can span several buckets, so the nearest
  // bucket is often a spike's neighbour.
  #hover(event) {
    if (event.type === "mouseout") return true; // Plotly also asks before it removes a tooltip
    const xval = this.#snap(this.#offsetsFrom(event));
    if (!Number.isFinite(xval)) return true;
    Plotly.Fx.hover(this.plot, { xval });
    return false;
  }

  // Draw the traces. A chart with no data is hidden, unless it is only zoomed to a range that has none.
  async draw(traces, { x = {}, y = {}, ...layout } = {}) {
    this.element.hidden = !x.range && !traces.some((trace) => trace.y.length);
    if (this.element.hidden) return;
    await loadPlotly();
    if (this.element.hidden || !this.plot.isConnected) return;
    const isNew = !this.plot.data;
    await Plotly.react(
      this.plot,
      traces,
      {
        margin: { l: 56, r: 10, t: 6, b: 24 },
        font: { family: "system-ui, sans-serif", size: 11, color: "#5d6878" },
        xaxis: { ...GRID, fixedrange: !this.#zoom, ...x },
        yaxis: { ...GRID, exponentformat: "SI", fixedrange: true, ...rangeIfConstant(traces, y), ...y },
        showlegend: false,
        hovermode: "x",
        dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
        ...layout,
      },
      CONFIG,
    );
    if (!isNew) return;
    this.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) this.#zoom([...this.plot.layout.xaxis.range]);
    });
    if (this.#pick) this.plot.addEventListener("pointerdown", (down) => this.#awaitTap(down), true);
    if (this.#snap) this.plot.on("plotly_beforehover", (event) => this.#hover(event));
    await new Promise((resolve) => setTimeout(resolve)); // so that it shows while the next is drawn
  }
}

// Build a Plotly line trace. One with few points also gets markers.
export function line(x, y, name, colour = COLOURS[0], shape = "linear") {
  const mode = x.length < 40 ? "lines+markers" : "lines";
  return {
    x,
    y,
    name: escapeHtml(name),
    mode,
    line: { color: colour, width: 1.6, shape },
    marker: { size: 4 },
    hovertemplate: "%{y:.5~g}<extra></extra>",
  };
}

// Build a legend's coloured symbol.
export const swatch = (colour, sign = "━") => h("span.swatch", { style: `color: ${colour}`, ariaHidden: true }, sign);

// Free the Plotly plots under an element that is about to be emptied.
export function purgeCharts(root) {
  root.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
}
