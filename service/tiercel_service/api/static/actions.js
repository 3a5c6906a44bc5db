// What can be done to a job, and the dialogs that go with it.

import { call, jobPath, post } from "./api.js";
import { fill, h, openDialog } from "./dom.js";

const SAMPLES_SHOWN = 64;
const ALLOWED = {
  Pause: ["queued", "starting", "running"],
  Resume: ["paused", "failed"],
  Cancel: ["queued", "starting", "running", "stopping", "paused"],
};

const explain = (error) => openDialog("That did not work", h("p.notice.bad", error.message));

// A form whose refusal appears inside it.
function ask(heading, verb, fields, send) {
  const [refusal, button] = [h("p.notice.bad", { hidden: true }), h("button.main", verb)];
  async function onsubmit(event) {
    event.preventDefault();
    button.disabled = true;
    await send().then(() => dialog.close(), (error) => Object.assign(refusal, { hidden: false, textContent: error.message }));
    button.disabled = false;
  }
  const dialog = openDialog(heading, h("form.stack", { onsubmit }, fields, refusal, h(".row", button)));
}

function overridesField(placeholder) {
  const box = h("textarea", { rows: 4, placeholder, spellcheck: false });
  const asYaml = () => (box.value.trim() ? `overrides:\n${box.value.replace(/^/gm, "  ")}\n` : "");
  return [h("label", "Overrides, in YAML", box), asYaml];
}

async function branch(id) {
  const { checkpoints } = await call(jobPath(id, "/checkpoints"));
  if (!checkpoints.length) throw new Error("The job has no checkpoint yet.");
  const step = h("select", checkpoints.reverse().map(({ step }) => h("option", { value: step }, `Step ${step}`)));
  const [field, asYaml] = overridesField("optimizer.lr: 1e-4");
  ask("Branch this job", "Start the branch", [h("label", "From the checkpoint of", step), field], async () => {
    location.hash = `#/jobs/${(await post(jobPath(id, "/branch"), `step: ${step.value}\n${asYaml()}`)).id}`;
  });
}

function resume(id) {
  const [field, asYaml] = overridesField("workers.count: 16");
  ask("Resume this job", "Resume now", field, () => post(jobPath(id, "/resume"), asYaml()));
}

function cancel(id) {
  ask("Cancel this job?", "Cancel the job", h("p", "It saves first. It cannot be resumed, but it can be branched."), () => post(jobPath(id, "/cancel")));
}

export function actions({ id, state, step }) {
  const handlers = { Pause: () => post(jobPath(id, "/pause")).catch(explain), Resume: () => resume(id), Cancel: () => cancel(id) };
  const buttons = Object.entries(handlers).map(([name, onclick]) => ALLOWED[name].includes(state) && h("button", { onclick }, name));
  return [buttons, h("button", { disabled: !step, onclick: () => branch(id).catch(explain) }, "Branch")];
}

export async function showSamples(id, step) {
  const body = h(".stack", h("p.soft", "Reading…"));
  openDialog(`The samples of step ${step}`, body);
  const shown = (sample) => h("",
    h("p.soft", `Sample ${sample.position} · ${sample.file ?? sample.source} · document ${sample.document} · epoch ${sample.epoch}`),
    h("pre", sample.text ?? sample.tokens.join(" ")),
  );
  await call(jobPath(id, `/steps/${step}/samples`)).then(
    ({ samples }) => fill(body, samples.slice(0, SAMPLES_SHOWN).map(shown), samples.length > SAMPLES_SHOWN && h("p.soft", `tiercel data show prints all ${samples.length}.`)),
    (error) => fill(body, h("p.notice.bad", error.message)),
  );
}
