// Numbers and jobs, as the pages write them.

import { session } from "./api.js";
import { h } from "./dom.js";

const QUIET_S = 60;
const orDash = (write) => (value) => (value == null ? "–" : write(value));
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const short = orDash((value) => compact.format(value));
export const whole = orDash((value) => value.toLocaleString("en"));
export const decimal = orDash((value) => value.toFixed(4));
export const precise = orDash((value) => `${Number(value.toPrecision(3))}`);
export const amount = orDash((value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 2 : 0 }));
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const size = (bytes) => (bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
export const when = (seconds) => new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
export const span = (ends, write) => [...new Set(ends.map(write))].join(" to ");
export const written = (value) => (typeof value === "string" ? value : JSON.stringify(value));

export const duration = orDash((seconds) => {
  const [unit, length] = [["days", 86400], ["h", 3600], ["min", 60]].find(([, length]) => seconds >= 1.5 * length) ?? [];
  return unit ? `${(seconds / length).toFixed(1)} ${unit}` : `${Math.round(seconds)} s`;
});

export const title = (job) => job.name || job.id;
export const hasEnded = (job) => Boolean(job.finished_at);

// The seconds since a running job's last step, once that is far longer than a step takes.
export function silence(job) {
  const stepSeconds = (job.global_batch_size * job.spec.batch.seq_length) / job.tokens_per_second || 0;
  const seconds = session.now() - job.stepped_at;
  return job.state === "running" && job.stepped_at && seconds > Math.max(QUIET_S, 10 * stepSeconds) ? seconds : null;
}

export const badge = (job) => (silence(job) ? h("span.state.silent", "no steps") : h(`span.state.${job.state}`, job.state));
export const progress = (job) => [h("progress", { max: job.total_steps, value: job.step, ariaLabel: "Steps" }), h(".soft.small", `${whole(job.step)} / ${whole(job.total_steps)}`)];

export function priceField(onchange) {
  const input = h("input.number", { type: "number", min: 0, step: "any", value: localStorage.getItem("price") ?? "" });
  input.oninput = () => {
    localStorage.setItem("price", input.validity.valid ? input.value : "");
    onchange();
  };
  return h("label.inline", "Price of a worker-hour", input);
}

export const price = () => Number(localStorage.getItem("price")) || null;
