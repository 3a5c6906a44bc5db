// A new job: the spec, its errors beside their keys, and its plan.

import { post } from "./api.js";
import { Chart, line } from "./charts.js";
import { card, figure, fill, h, short, size, table, whole } from "./dom.js";
import { EXAMPLES } from "./examples.js";

const PAUSE_MS = 400;
const [LINE_PX, PADDING_PX] = [22, 11];  // of the text area

// The line of the deepest key of `path` that is written down. It reads block and flow YAML, and JSON.
function lineOf(text, { path, message }) {
  if (!path.length) return (message.match(/line (\d+)/)?.[1] ?? 1) - 1;
  let at = 0;
  for (const [depth, key] of path.filter((part) => typeof part === "string").entries()) {
    const before = depth || text.trimStart().startsWith("{") ? "(?<![\\w])" : "^";
    const found = text.slice(at).search(new RegExp(`${before}["']?${key.replace(/\W/g, "\\$&")}["']?\\s*:`, "m"));
    if (found < 0) break;
    at += found;
  }
  return text.slice(0, at).split("\n").length - 1;
}

function planParts(plan) {
  const { total, ...parts } = plan.memory;
  const about = (source) => (source.estimated ? "about " : "");
  const sources = plan.sources.map((source) => [source.path, about(source) + short(source.tokens), about(source) + (source.epochs?.toFixed(2) ?? "–")]);
  return [
    plan.warnings.map((warning) => h("p.notice", warning)),
    h(".figures",
      figure("Parameters", short(plan.parameters)), figure("Active parameters", short(plan.active_parameters)), figure("Steps", whole(plan.total_steps)),
      figure("Tokens", short(plan.total_tokens)), figure("Memory per worker", size(total)), figure("Checkpoint", size(plan.checkpoint_bytes)),
    ),
    card("Memory of a worker", table(Object.keys(parts), [Object.values(parts).map(size)])),
    card("Data", table(["Source", "Tokens", "Epochs"], sources)),
  ];
}

export function editorPage() {
  const box = h("textarea", { spellcheck: false, ariaLabel: "Spec", oninput: () => edited(), value: sessionStorage.getItem("draft") ?? Object.values(EXAMPLES)[0] });
  const [beside, problems, summary] = [h(""), h("p.notice.bad", { hidden: true }), h(".stack")];
  const [sizes, rates] = [new Chart("Global batch size"), new Chart("Learning rate")];
  const submit = h("button.main", { disabled: true, onclick }, "Submit");
  const choices = Object.keys(EXAMPLES).map((name) => h("option", name));
  const examples = h("select.rest", { ariaLabel: "Examples", onchange: () => edited(EXAMPLES[examples.value]) }, h("option", { value: "", hidden: true }, "Start from an example"), choices);
  let timer;

  function show(plan, error) {
    Object.assign(problems, { hidden: !error, textContent: error?.message });
    fill(beside, (error?.problems ?? []).map((problem) => h(".beside", { title: problem.message, style: `top: ${PADDING_PX + LINE_PX * lineOf(box.value, problem)}px` }, problem.message)));
    fill(summary, plan ? planParts(plan) : h(".card.empty", "The plan appears once the spec is valid."));
    const stages = (plan?.batch_stages ?? []).flatMap(({ from_step, to_step, global_batch_size }) => [from_step, to_step].map((step) => ({ step, global_batch_size })));
    sizes.draw([line(stages, "step", "global_batch_size", "size")], { y: { rangemode: "tozero" } });
    rates.draw([line(plan?.learning_rate ?? [], "step", "lr", "rate")], { y: { exponentformat: "e" } });
    submit.disabled = !plan;
  }

  function edited(text = box.value) {
    if (text !== box.value) box.value = text;
    box.rows = Math.max(20, text.split("\n").length + 1);
    sessionStorage.setItem("draft", text);
    submit.disabled = true;
    clearTimeout(timer);
    timer = setTimeout(async () => {
      const answer = await post("plans", text).then((plan) => [plan], (error) => [null, error]);
      if (text === box.value) show(...answer);
    }, PAUSE_MS);
  }

  async function onclick() {
    submit.disabled = true;
    await post("jobs", box.value).then((job) => (location.hash = `#/jobs/${job.id}`), (error) => show(null, error));
  }

  edited();
  const editor = h(".stack", h(".editor", box, beside), problems);
  return { parts: [h(".row", h("h1", "New job"), examples, submit), h(".halves", editor, h(".stack", summary, sizes.element, rates.element))] };
}
