// The list of named pins.

import { clear, clearProblems, runOnce } from "./actions.js";
import { duration, element, find, update, whole } from "./page.js";
import { fetchJson } from "./server.js";

const list = find("#pins ul");
const problem = find("#pins .problem");
const rows = new Map(); // by name, from the top
let lines = 0; // in the list's grid, including those that removed pins have left empty

/** While the pointer is over the list no row moves: a removed pin leaves a gap, and a new one comes last. */
export function renderPins(pins) {
  const names = new Set(pins.map(({ name }) => name));
  for (const name of rows.keys()) if (!names.has(name)) remove(name);
  for (const { name, tokens, ttl } of pins) {
    if (!rows.has(name)) rows.set(name, list.appendChild(pinRow(name)));
    update(rows.get(name).querySelector(".muted"), `${whole(tokens)} tokens${ttl ? `, ${duration(ttl)}` : ""}`);
  }
  if (!list.matches(":hover")) closeGaps();
  list.style.gridTemplateRows = lines ? `repeat(${lines}, var(--row))` : "";
  find("#pins .empty").hidden = pins.length > 0;
}

function closeGaps() {
  lines = 0;
  for (const row of rows.values()) row.style.gridRow = ++lines;
}

function pinRow(name) {
  const onclick = ({ target }) => runOnce(target, problem, () => unpin(name));
  return element(
    "li",
    { tabIndex: -1, style: { gridRow: ++lines } },
    element("b", { className: "name", dir: "auto", title: name }, name),
    element("span", { className: "muted" }),
    element("button", { onclick, ariaDescription: name }, "Unpin"),
  );
}

async function unpin(name) {
  try {
    await fetchJson("DELETE", `v1/prefixes?${new URLSearchParams({ name })}`); // a browser would resolve ".." in a path
  } catch (error) {
    problem.subject = rows.get(name);
    if (error.status !== 404) throw error; // 404 means that it is gone already
  }
  dispatchEvent(new Event("cachechange"));
}

function remove(name) {
  const row = rows.get(name);
  // Move the focus to the next row, and not to its button, which a second Enter would press.
  if (row.contains(document.activeElement)) (row.nextSibling ?? row.previousSibling ?? list).focus({ preventScroll: true });
  if (problem.subject === row) clear(problem);
  clearProblems(409); // there is room in the pin budget
  row.remove();
  rows.delete(name);
}
