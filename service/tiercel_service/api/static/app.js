// Signs in, shows the page that the address names, and keeps it fresh.

import { call, session } from "./api.js";
import { forgetCharts } from "./charts.js";
import { comparePage } from "./compare.js";
import { h } from "./dom.js";
import { editorPage } from "./editor.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";

const REFRESH_MS = 1000;
const main = document.querySelector("main");
const trouble = document.querySelector("#trouble");
let shown;

function signInPage() {
  const token = h("input", { type: "password", required: true, autofocus: true, autocomplete: "off" });
  const refusal = h("p.notice.bad", { hidden: true });
  async function onsubmit(event) {
    event.preventDefault();
    session.token = token.value.trim();
    try {
      await call("cluster");
      show();
    } catch (error) {
      session.token = null;
      Object.assign(refusal, { hidden: false, textContent: error.status === 401 ? "That token is not valid." : error.message });
    }
  }
  const hint = "Ask an admin for one, or find the service's own in the file “token” under TIERCEL_HOME.";
  const form = h("form.card.narrow.stack", { onsubmit }, h("h1", "Sign in"), h("label", "Token", token), h("p.soft", hint), refusal, h("button.main", "Sign in"));
  return { parts: [form] };
}

function choosePage() {
  const [, name, argument = ""] = location.hash.split("/").map(decodeURIComponent);
  if (!session.token) return signInPage();
  if (name === "jobs") return jobPage(argument);
  if (name === "compare") return comparePage(argument.split(","));
  return name === "new" ? editorPage() : jobsPage();
}

function signOut() {
  session.token = null;
  show();
}

// A page is its elements, and optionally a `refresh` that is called for as long as it is shown.
async function show() {
  const page = (shown = choosePage());
  document.querySelector("nav").hidden = !session.token;
  trouble.hidden = true;
  forgetCharts(main);
  main.replaceChildren(...page.parts);
  while (page === shown && page.refresh) {
    const error = document.hidden ? null : await page.refresh().then(() => null, (failure) => failure);
    if (page !== shown) return;
    if (error?.status === 401) return signOut();
    if (error?.status === 404) return main.replaceChildren(h(".card.empty", error.message));
    Object.assign(trouble, { hidden: !error, textContent: error && `Trying again: ${error.message}` });
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

document.querySelector("#sign-out").onclick = signOut;
addEventListener("hashchange", show);
show();
