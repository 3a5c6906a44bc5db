// What can be done to a job, and the forms that go with it.

import { create, jobPath, post, session } from "./api.js";
import { ask, button, explain, fill, h, latest } from "./dom.js";
import { editAsNew } from "./editor.js";
import { previewParts } from "./plans.js";
import { hasEnded, whole } from "./words.js";

const TYPING_MS = 400;

// Lines of key=value, also as a shell has them after --set, become YAML.
function asYaml(text) {
  const lines = text.split(/\n|\s(?=--set\s)/).map((line) => line.replace(/^--set\s+(['"]?)(.*?)\1[\s\\]*$/, "$2").replace(/^([^\s=:]+)\s*=\s*(?=\S)/, "$1: "));
  return text.trim() ? `overrides:\n${lines.map((line) => `  ${line}\n`).join("")}` : "";
}

// A field for overrides, and under it what they would do.
function overridesForm(id, placeholder, step) {
  const [box, preview] = [h("textarea", { rows: 4, placeholder, spellcheck: false }), h(".stack", { ariaLive: "polite" })];
  const body = () => asYaml(box.value) + (step ? `step: ${step.value}\n` : "");
  const look = latest(() => post(jobPath(id, "/preview"), body()), (found, error) => fill(preview, error ? h("p.notice", error.message) : previewParts(found)), TYPING_MS);
  box.oninput = look;
  if (step) step.onchange = look;
  look();
  return [[h("label", "Overrides, as key=value or YAML", box), preview], body];
}

function branch(id, checkpoints) {
  const step = h("select", checkpoints.toReversed().map(({ step }) => h("option", { value: step }, `Step ${whole(step)}`)));
  const [fields, body] = overridesForm(id, "optimizer.lr=1e-4", step);
  ask("Branch this job", "Start the branch", [h("label", "From the checkpoint of", step), fields], async () => {
    location.hash = `#/jobs/${(await create(jobPath(id, "/branch"), body())).id}`;
  });
}

function resume(id) {
  const [fields, body] = overridesForm(id, "workers.count=16");
  ask("Resume this job", "Resume now", fields, () => post(jobPath(id, "/resume"), body()));
}

function cancel(id) {
  ask("Cancel this job?", "Cancel the job", h("p", "It saves first. It cannot be resumed, but it can be branched."), () => post(jobPath(id, "/cancel")));
}

export const mayResume = (job) => session.mayChange(job) && (!job.held_by || session.me.role === "admin");

export function actions(job, checkpoints) {
  const { id, state } = job;
  if (!session.mayWrite) return h("span.soft", "A viewer's token changes nothing.");
  return [
    session.mayChange(job) && [
      button("Pause", () => post(jobPath(id, "/pause")).catch(explain), ["queued", "starting", "running"].includes(state)),
      button("Resume", () => resume(id), ["paused", "failed"].includes(state) && mayResume(job)),
      button("Cancel", () => cancel(id), !hasEnded(job)),
    ],
    button("Branch", () => branch(id, checkpoints), checkpoints.length),
    button("Copy to the editor", () => editAsNew(job.spec)),
  ];
}

// For a job that has failed. `checkpoints` is null until the store has answered.
export function nextSteps(job, checkpoints) {
  const from = !checkpoints ? "its newest checkpoint" : checkpoints.length ? `its checkpoint of step ${whole(checkpoints.at(-1).step)}` : "the beginning, as it has no checkpoint";
  return h("ul",
    h("li", `Mend the cause, then ${mayResume(job) ? "" : `ask ${job.held_by ? "an admin" : job.owner} to `}resume it. It goes on from ${from}, and takes overrides such as batch.micro_batch_size=1.`),
    checkpoints?.length > 1 && h("li", "If the training itself went wrong, branch from an earlier checkpoint, with a lower rate or other data."),
    h("li", "The log at the end of this page has what the workers printed."),
  );
}
