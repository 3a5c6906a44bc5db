// Builds and updates elements. Strings only ever become text nodes, so no name, log line or sample can be markup.

const properties = new WeakMap();

export function h(spec, ...parts) {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor === Object) properties.set(Object.assign(element, part), part);
    else if (part != null && part !== false && part !== "") element.append(part);
  }
  return element;
}

function update(old, next) {
  if (old.nodeType === Node.TEXT_NODE) {
    const isSelected = !getSelection().isCollapsed && getSelection().containsNode(old, true);
    if (old.data !== next.data && !isSelected) old.data = next.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!next.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of next.attributes) if (name !== "style" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (next.style.length) old.style.cssText = next.style.cssText;
  for (const [name, value] of Object.entries(properties.get(next) ?? {})) if (name.startsWith("on")) old[name] = value;
  adopt(old, [...next.childNodes]);
  return old;
}

function adopt(parent, wanted) {
  const olds = Map.groupBy(parent.childNodes, (node) => node.key ?? node.nodeName);
  const nodes = new Set(wanted.map((node) => {
    const old = olds.get(node.key ?? node.nodeName)?.shift();
    return old ? update(old, node) : node;
  }));
  for (const unused of [...olds.values()].flat()) unused.remove();
  const focused = document.activeElement;
  let at = parent.firstChild;
  for (const node of nodes) node === at ? (at = at.nextSibling) : parent.insertBefore(node, at);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

// Nothing moves between a press and its click.
let postponed = null;
function release() {
  const waiting = postponed;
  setTimeout(() => {
    if (postponed === waiting) postponed = null;
    for (const [element, parts] of waiting ?? []) fill(element, parts);
  });
}
addEventListener("pointerdown", ({ button, target }) => (postponed = button || target.closest("select") ? null : new Map()), true);
for (const name of ["pointerup", "pointercancel"]) addEventListener(name, release, true);

// Changes only what differs, which keeps the reader's focus, selection and place. A `key` tells siblings apart.
export function fill(element, ...parts) {
  if (postponed) postponed.set(element, parts);
  else adopt(element, [...h("", parts).childNodes]);
}

export const isInUse = (element) => element.contains(document.activeElement) || (!getSelection().isCollapsed && getSelection().containsNode(element, true));

export const link = (page, id, text = id) => h("a", { href: `#/${page}/${encodeURIComponent(id)}` }, text);
export const figure = (name, value, remark) => h(".card", { key: name }, h("span.soft", name), h("strong", value), remark && h("span.soft.small", remark));
export const card = (name, ...parts) => h("section.card", { key: name }, h("h2", name), parts);
export const button = (name, onclick, isEnabled = true) => h("button", { key: name, type: "button", onclick, disabled: !isEnabled }, name);
export const notices = (texts) => texts.map((text) => h("p.notice", text));

// A row is its cells, and may have a `key`. Where a head ends in "?", a narrow screen leaves the column out.
export function table(label, heads, rows) {
  const cell = (tag, column, content) => h(heads[column].endsWith?.("?") ? `${tag}.roomy` : tag, content);
  const head = h("tr", heads.map((name, column) => cell("th", column, name.replace?.(/\?$/, "") ?? name)));
  const body = rows.map((row) => h("tr", { key: row.key }, row.map((content, column) => cell("td", column, content))));
  return h(".scrolls", { role: "region", ariaLabel: label, tabIndex: 0 }, h("table", h("thead", head), h("tbody", body)));
}

export const keyed = (key, row) => Object.assign(row, { key });

export function openDialog(heading, ...parts) {
  const close = h("button.rest", { onclick: () => dialog.close() }, "Close");
  const dialog = h("dialog", { ariaLabel: heading, onclose: () => dialog.remove() }, h(".stack", h(".row", h("h1", heading), close), parts));
  document.querySelector("main").append(dialog);
  dialog.showModal();
  return dialog;
}

export const explain = (error) => error.status !== 401 && openDialog("That did not work", h("p.notice.bad", error.message));

// A form whose refusal appears inside it.
export function ask(heading, verb, fields, send) {
  const [refusal, submit] = [h("p.notice.bad", { hidden: true, role: "alert" }), h("button.main", verb)];
  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    await send().then(() => dialog.close(), (error) => Object.assign(refusal, { hidden: false, textContent: error.message }));
    submit.disabled = false;
  }
  const dialog = openDialog(heading, h("form.stack", { onsubmit, oninput: () => (refusal.hidden = true) }, fields, refusal, h(".row", submit)));
}

// For work that follows typing or zooming: only the newest call's answer is used.
export function latest(work, use, pauseMs = 0) {
  let [calls, timer] = [0];
  return () => {
    const own = ++calls;
    clearTimeout(timer);
    timer = setTimeout(() => work().then((answer) => [answer], (error) => [null, error]).then((result) => own === calls && use(...result)), pauseMs);
  };
}
