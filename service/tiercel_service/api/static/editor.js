// A new job: the spec, its problems by line, and its plan.

import { create, post, session, withQuery } from "./api.js";
import { Chart, line } from "./charts.js";
import { button, debounced, fill, h } from "./dom.js";
import { EXAMPLES } from "./examples.js";
import { planParts } from "./plans.js";
import { price, priceField } from "./words.js";

const TYPING_MS = 400;
const GPUS = ["a100", "a100-40g", "b200", "h100", "h200", "l40s"];

// Replace the draft with `text`. The old draft is kept for "Back to my draft", unless it was loaded and never edited.
function replaceDraft(text) {
  const [draft, own] = ["draft", "replaced"].map((key) => sessionStorage.getItem(key));
  if (draft && draft !== text && draft !== sessionStorage.getItem("loaded")) sessionStorage.setItem("replaced", draft);
  if (text !== draft) sessionStorage.setItem("loaded", text === own ? "" : text);
  sessionStorage.setItem("draft", text);
}

// Open the editor on a copy of a spec.
export function editAsNew(spec) {
  replaceDraft(JSON.stringify(spec, null, 2));
  location.hash = "#/new";
}

// Build the page on which a spec is edited, planned and submitted.
export function editorPage() {
  const box = h("textarea", {
    spellcheck: false,
    autocapitalize: "off",
    wrap: "off",
    ariaLabel: "Spec",
    oninput: edited,
  });
  const gutter = h(".gutter", { ariaHidden: true });
  const problems = h(".stack.problems", { ariaLive: "polite" });
  const summary = h(".stack");
  const batchChart = new Chart("Global batch size");
  const lrChart = new Chart("Learning rate");
  const submit = h("button.main", { disabled: true, hidden: !session.mayWrite, onclick: send }, "Submit");
  const restore = button("Back to my draft", () => load(sessionStorage.getItem("replaced")));
  const examples = h(
    "select",
    { ariaLabel: "Examples", onchange: () => load(EXAMPLES[examples.value]) },
    h("option", { value: "", hidden: true }, "Start from an example"),
    Object.keys(EXAMPLES).map((name) => h("option", name)),
  );
  const gpu = h(
    "select",
    { onchange: edited },
    h("option", { value: "" }, "this cluster"),
    GPUS.map((name) => h("option", name)),
  );
  const refreshPlan = debounced(plan, show, TYPING_MS);

  // Fetch the plan, and work out its costs here: a price needs a time forecast, and only the plan says if there is one.
  async function plan() {
    const made = await post(withQuery("plans", { gpu: gpu.value }), box.value);
    for (const { forecast } of [made, ...made.layouts]) {
      if (forecast && price()) forecast.cost = forecast.worker_hours.map((hours) => hours * price());
    }
    return made;
  }

  function goTo(number) {
    const lines = box.value.split("\n");
    const start = lines.slice(0, number - 1).reduce((sum, text) => sum + text.length + 1, 0);
    box.focus({ preventScroll: true });
    box.setSelectionRange(start, start + (lines[number - 1]?.length ?? 0));
    gutter.children[number - 1]?.scrollIntoView({ block: "center" });
  }

  function showProblems(error, retry) {
    const found = error?.problems ?? [];
    const each = ({ line, text }) =>
      h("p.notice.bad", line && [h("button.quiet.link", { onclick: () => goTo(line) }, `Line ${line}`), " · "], text);
    const failure =
      error && !found.length && h("p.notice", `The request failed: ${error.message}. `, button("Try again", retry));
    fill(problems, found.map(each), failure);
    fill(
      gutter,
      box.value
        .split("\n")
        .map((_, index) => h(found.some(({ line }) => line === index + 1) ? ".wrong" : "", `${index + 1}`)),
    );
  }

  function show(made, error) {
    showProblems(error, refreshPlan);
    const whyNoPlan = error?.problems?.length
      ? "The plan appears once the spec is valid."
      : "The spec has not been checked.";
    fill(summary, made ? planParts(made) : h(".card.empty", whyNoPlan));
    const stages = made?.batch_stages ?? [];
    const shapes = (made?.phases ?? [])
      .slice(1)
      .map(({ from_step: x }) => ({
        type: "line",
        x0: x,
        x1: x,
        y0: 0,
        y1: 1,
        yref: "paper",
        line: { width: 1, dash: "dot" },
      }));
    const schedule = made?.learning_rate ?? [];
    Promise.allSettled([
      batchChart.draw(
        [
          line(
            stages.flatMap((each) => [each.from_step, each.to_step]),
            stages.flatMap((each) => [each.global_batch_size, each.global_batch_size]),
            "size",
          ),
        ],
        { y: { rangemode: "tozero" }, shapes },
      ),
      lrChart.draw(
        [
          line(
            schedule.map(({ step }) => step),
            schedule.map(({ lr }) => lr),
            "learning rate",
          ),
        ],
        { y: { exponentformat: "e" }, shapes },
      ),
    ]);
    submit.disabled = !made || made.sources.some((source) => source.missing);
  }

  function edited() {
    box.rows = Math.max(20, box.value.split("\n").length + 1);
    sessionStorage.setItem("draft", box.value);
    restore.hidden = [null, box.value].includes(sessionStorage.getItem("replaced"));
    submit.disabled = true;
    showProblems(null);
    refreshPlan();
  }

  function load(text) {
    replaceDraft(text);
    box.value = text;
    examples.value = "";
    edited();
  }

  async function send() {
    submit.disabled = true;
    await create("jobs", box.value).then(
      (job) => (location.hash = `#/jobs/${job.id}`),
      (error) => showProblems(error, send),
    );
    submit.disabled = false;
  }

  load(sessionStorage.getItem("draft") ?? Object.values(EXAMPLES)[0]);
  const settings = h(".row", h("label.inline", "Plan for", gpu), priceField(refreshPlan));
  const halves = h(
    ".halves",
    h(".stack", h(".editor", gutter, box), problems),
    h(".stack", settings, summary, batchChart.element, lrChart.element),
  );
  return { parts: [h(".row", h("h1", "New job"), h(".row.rest", restore, examples, submit)), halves] };
}
