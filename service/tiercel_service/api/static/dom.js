// Builds elements. Strings only ever become text nodes, so no name, log line or sample can be markup.

export function h(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor === Object) Object.assign(element, part);
    else if (part != null && part !== false) element.append(part);
  }
  return element;
}

// Leaves an unchanged element alone, which keeps the reader's selection and focus.
export function fill(element, ...parts) {
  const next = h("", parts);
  if (next.innerHTML !== element.innerHTML) element.replaceChildren(...next.childNodes);
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
export const short = (value) => (value == null ? "–" : compact.format(value));
export const whole = (value) => (value == null ? "–" : value.toLocaleString("en"));
export const decimal = (value) => (value == null ? "–" : value.toFixed(4));
export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const size = (bytes) => (bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);
export const when = (seconds) => new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const title = (job) => job.name || job.id;
export const jobLink = (id, text) => h("a", { href: `#/jobs/${encodeURIComponent(id)}` }, text);
export const badge = (job) => h(`span.state.${job.state}`, job.state);
export const figure = (name, value) => h(".card", h("span.soft", name), h("strong", value));
export const card = (name, ...parts) => h("section.card.scrolls", h("h2", name), parts);

export function table(heads, rows) {
  return h("table", h("thead", h("tr", heads.map((head) => h("th", head)))), h("tbody", rows.map((row) => h("tr", row.map((cell) => h("td", cell))))));
}

export function openDialog(heading, ...parts) {
  const close = h("button.rest", { onclick: () => dialog.close() }, "Close");
  const dialog = h("dialog", { onclose: () => dialog.remove() }, h(".stack", h(".row", h("h1", heading), close), parts));
  document.querySelector("main").append(dialog);
  dialog.showModal();
  return dialog;
}
