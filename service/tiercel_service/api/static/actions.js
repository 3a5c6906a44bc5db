// The actions on a job, and the forms that go with them.

import { create, jobPath, post, session } from "./api.js";
import { button, debounced, fill, h, openForm, showError } from "./dom.js";
import { editAsNew } from "./editor.js";
import { previewParts } from "./plans.js";
import { hasEnded, integer } from "./words.js";

const TYPING_MS = 400;

// Turn the overrides field into a YAML request body. It takes YAML, key=value lines, or a shell's --set options.
function asYaml(text) {
  const lines = text
    .split(/\n|\s(?=--set\s)/)
    .map((line) => line.replace(/^--set\s+(['"]?)(.*?)\1[\s\\]*$/, "$2").replace(/^([^\s=:]+)\s*=\s*(?=\S)/, "$1: "));
  return text.trim() ? `overrides:\n${lines.map((line) => `  ${line}\n`).join("")}` : "";
}

// Build a field for overrides with a live preview under it. Returns the fields, and a function that gives the request's
// body.
function overridesForm(id, placeholder, step) {
  const box = h("textarea", { rows: 4, placeholder, spellcheck: false });
  const preview = h(".stack", { ariaLive: "polite" });
  const body = () => asYaml(box.value) + (step ? `step: ${step.value}\n` : "");
  const refreshPreview = debounced(
    () => post(jobPath(id, "/preview"), body()),
    (found, error) => fill(preview, error ? h("p.notice", error.message) : previewParts(found)),
    TYPING_MS,
  );
  box.oninput = refreshPreview;
  if (step) step.onchange = refreshPreview;
  refreshPreview();
  return [[h("label", "Overrides, as key=value or YAML", box), preview], body];
}

function branch(id, checkpoints) {
  const step = h(
    "select",
    checkpoints.toReversed().map(({ step }) => h("option", { value: step }, `Step ${integer(step)}`)),
  );
  const [fields, body] = overridesForm(id, "optimizer.lr=1e-4", step);
  openForm("Branch this job", "Start the branch", [h("label", "From the checkpoint of", step), fields], async () => {
    location.hash = `#/jobs/${(await create(jobPath(id, "/branch"), body())).id}`;
  });
}

function resume(id) {
  const [fields, body] = overridesForm(id, "workers.count=16");
  openForm("Resume this job", "Resume now", fields, () => post(jobPath(id, "/resume"), body()));
}

function cancel(id) {
  openForm(
    "Cancel this job?",
    "Cancel the job",
    h("p", "It saves first. It cannot be resumed, but it can be branched."),
    () => post(jobPath(id, "/cancel")),
  );
}

// Tell whether the user may resume a job. Only an admin may resume one that an admin has paused.
export const mayResume = (job) => session.mayChange(job) && (!job.held_by || session.me.role === "admin");

// Build the buttons for what the user may do to a job.
export function actions(job, checkpoints) {
  const { id, state } = job;
  if (!session.mayWrite) return h("span.soft", "A viewer's token changes nothing.");
  return [
    session.mayChange(job) && [
      button(
        "Pause",
        () => post(jobPath(id, "/pause")).catch(showError),
        ["queued", "starting", "running"].includes(state),
      ),
      button("Resume", () => resume(id), ["paused", "failed"].includes(state) && mayResume(job)),
      button("Cancel", () => cancel(id), !hasEnded(job)),
    ],
    button("Branch", () => branch(id, checkpoints), checkpoints.length),
    button("Copy to the editor", () => editAsNew(job.spec)),
  ];
}

function resumePoint(checkpoints) {
  if (!checkpoints) return "its newest checkpoint";
  if (!checkpoints.length) return "the beginning, as it has no checkpoint";
  return `its checkpoint of step ${integer(checkpoints.at(-1).step)}`;
}

// Build the list of what to do about a failed job. `checkpoints` is null until the store has answered.
export function nextSteps(job, checkpoints) {
  const whom = job.held_by ? "an admin" : job.owner;
  const action = mayResume(job) ? "resume it" : `ask ${whom} to resume it`;
  return h(
    "ul",
    h(
      "li",
      `Fix the cause, then ${action}. It goes on from ${resumePoint(checkpoints)}, and takes overrides such as batch.micro_batch_size=1.`,
    ),
    checkpoints?.length > 1 &&
      h(
        "li",
        "If the training itself went wrong, branch from an earlier checkpoint, with a lower learning rate or other data.",
      ),
    h("li", "The log at the end of this page has what the workers printed."),
  );
}
