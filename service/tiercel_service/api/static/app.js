// Signs in, shows the page that the address names, and keeps it fresh.

import { call, leavePage, pageSignal, READ_TIMEOUT_S, session } from "./api.js";
import { forgetFailures, forgetNews, report } from "./banner.js";
import { purgeCharts } from "./charts.js";
import { comparePage } from "./compare.js";
import { h } from "./dom.js";
import { editorPage } from "./editor.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { sweepPage, sweepsPage } from "./sweeps.js";
import { teamPage } from "./team.js";

const REFRESH_MS = 1000;
const SETTLING_MS = 1000 * READ_TIMEOUT_S; // a part that has not answered by then has timed out
const main = document.querySelector("main");
let shown;

function signInPage(why) {
  const token = h("input", { type: "password", required: true, autocomplete: "off", pattern: "[ -~]+" });
  function onsubmit(event) {
    event.preventDefault();
    session.token = token.value.trim();
    show();
  }
  const hint = h("p.soft", "Ask an admin for one, or find the service's own in the file “token” under TIERCEL_HOME.");
  const errorNotice = why && h("p.notice.bad", { role: "alert" }, why);
  return {
    parts: [
      h(
        "form.card.narrow.stack",
        { onsubmit },
        h("h1", "Sign in"),
        h("label", "Token", token),
        hint,
        errorNotice,
        h("button.main", "Sign in"),
      ),
    ],
    focus: token,
  };
}

// Build the page that is shown while the token is being checked.
function signingInPage() {
  async function refresh() {
    session.me = await call("me");
    show();
  }
  return { parts: [h("h1.soft", "Signing in…")], refresh };
}

// Build the page that the address names, or the sign-in page with the message `why`.
function choosePage(why) {
  const [path, query] = location.hash.split("?");
  const [, name, argument] = path.split("/").map((part) => new URLSearchParams(`p=${part}`).get("p"));
  if (!session.token) return signInPage(why);
  if (!session.me) return signingInPage();
  if (name === "jobs" && argument) return jobPage(argument);
  if (name === "compare" && argument) return comparePage([...new Set(argument.split(","))]);
  if (name === "sweeps") return argument ? sweepPage(argument) : sweepsPage();
  if (name === "team") return teamPage();
  return name === "new" ? editorPage() : jobsPage(new URLSearchParams(query));
}

// Scroll to `top`, and stay there while the page's other parts arrive, unless the reader scrolls away.
function returnTo(top) {
  const scrolledAway = new AbortController();
  const signal = AbortSignal.any([scrolledAway.signal, pageSignal(), AbortSignal.timeout(SETTLING_MS)]);
  let reached; // less than `top` while the page is too short
  function go() {
    scrollTo(0, top);
    reached = scrollY;
  }
  const observer = new ResizeObserver(go);
  // `top` was measured on the whole page, so the browser must not add to it the height of a part that comes late.
  main.style.overflowAnchor = "none";
  go();
  observer.observe(main);
  addEventListener("scroll", () => scrollY !== reached && scrolledAway.abort(), { signal });
  signal.addEventListener("abort", () => {
    observer.disconnect();
    main.style.overflowAnchor = "";
  });
}

// Show the page that the address names, and refresh it until another takes its place. A page is `{ parts, focus,
// refresh }`, of which only `parts`, its elements, is required.
async function show(why) {
  leavePage();
  const page = choosePage(why);
  const scrolled = history.state?.scrolled;
  shown = page;
  for (const part of document.querySelectorAll("nav, #account")) part.hidden = !session.me;
  document.querySelector("#who").textContent = session.me && `${session.me.user} (${session.me.role})`;
  forgetFailures();
  if (!session.me) forgetNews();
  purgeCharts(main);
  main.replaceChildren(...page.parts);
  (page.focus ?? main).focus({ preventScroll: true });
  scrollTo(0, 0);
  let isNew = true; // until the first refresh that succeeds
  while (page === shown && page.refresh) {
    const error = document.hidden
      ? null
      : await page.refresh().then(
          () => null,
          (failure) => failure,
        );
    if (page !== shown) return;
    if (error?.status === 404) {
      leavePage();
      forgetFailures();
      return main.replaceChildren(h(".card.empty.stack", h("h1", "Not found"), error.message));
    }
    if (error && error.status === undefined) reportError(error);
    if (isNew && !error && scrolled) returnTo(scrolled);
    if (!error) isNew = false;
    report(error);
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

// Remember the scroll position, so that Back returns to it once the page has its content.
history.scrollRestoration = "manual";
addEventListener("click", () => history.replaceState({ ...history.state, scrolled: scrollY }, ""), true);
document.querySelector("#sign-out").onclick = () => session.end();
addEventListener("signedout", ({ detail }) => show(detail));
addEventListener("hashchange", () => show());
show();
