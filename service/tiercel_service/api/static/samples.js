// The text of a step.

import { call, jobPath } from "./api.js";
import { button, fill, h, openDialog } from "./dom.js";
import { decimal, integer, precise } from "./words.js";

const SHOWN = 64;

function sample({ position, file, source, document, epoch, text, tokens, parts }) {
  const content = parts
    ? parts.map((part) => (part.counts ? h("mark", part.text) : part.text))
    : (text ?? tokens.join(" "));
  const origin = `Sample ${integer(position)} · ${file ?? source} · document ${integer(document)} · epoch ${epoch}`;
  return h("", h("p.soft.small", origin), h("pre", { tabIndex: 0 }, content));
}

function summary(record) {
  const loss = record.loss == null ? "not finite" : decimal(record.loss);
  return `Loss ${loss}, gradient norm ${precise(record.grad_norm)}`;
}

// Open a dialog with a step's loss and the text of its samples.
export async function showSamples(id, step, totalSteps) {
  const numbers = h("p");
  const body = h(".stack", h("p.soft", "Reading…"));
  function go(next) {
    dialog.close();
    showSamples(id, next, totalSteps);
  }
  const stepButtons = h(
    ".row",
    button("Previous", () => go(step - 1), step > 1),
    button("Next", () => go(step + 1), step < totalSteps),
    numbers,
  );
  const dialog = openDialog(`The samples of step ${integer(step)}`, stepButtons, body);
  try {
    const [record] = (await call(jobPath(id, `/metrics?from_step=${step}&to_step=${step}`))).metrics;
    fill(numbers, record ? summary(record) : "It has not been trained yet.");
    const { samples } = await call(jobPath(id, `/steps/${step}/samples`));
    fill(
      body,
      samples.some((each) => each.parts) &&
        h("p.soft", "In a record, only the ", h("mark", "marked"), " tokens count in the loss."),
      samples.slice(0, SHOWN).map(sample),
      samples.length > SHOWN && h("p.soft", `tiercel data show prints all ${samples.length}.`),
    );
  } catch (error) {
    fill(body, h("p.notice.bad", error.message));
  }
}
