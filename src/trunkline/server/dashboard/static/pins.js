// The list of named pins.

import { clear, clearProblems, runOnce } from "./actions.js";
import { element, find, pinFacts, progressText, update, whole } from "./page.js";
import { previewPin } from "./pin-preview.js";
import { fetchJson } from "./server.js";

const MAX_ROWS = 50;

const list = find("#pins ul");
const filter = find("#pins input");
const problem = find("#pins .problem");
const rows = new Map(); // by name
let lines = 0; // in the list's grid, including those that removed pins have left empty
let pins = new Map(); // by name. One that is being computed has `progress`, and `tokens` only if it replaces another.
let firstName = null;

export function renderPins({ data, computing }) {
  const before = pins;
  pins = new Map(computing.map((progress) => [progress.name, { name: progress.name, progress }]));
  for (const pin of data) pins.set(pin.name, { ...pins.get(pin.name), ...pin });
  if ([...before.values()].some((pin) => pin.tokens && !pins.has(pin.name))) clearProblems(409); // there is room in the pin budget
  render(list.matches(":hover"));
}

/** For a pin that the user has just added, which could otherwise be lost among thousands. */
export function showFirst(name) {
  firstName = name;
  filter.value = "";
  list.scrollTop = 0;
}

export function forgetPins() {
  showFirst(null);
  pins = new Map();
  render(false);
}

/** While the pointer is over the list no row moves: a removed pin leaves a gap, and a new one comes last. */
function render(keepsPlaces) {
  const wanted = filter.value.trim().toLowerCase();
  const matches = [...pins.values()].filter(({ name }) => name.toLowerCase().includes(wanted));
  const rank = ({ name, progress }) => (keepsPlaces && rows.has(name) ? 0 : progress ? 1 : name === firstName ? 2 : 3);
  const shown = matches.sort((one, other) => rank(one) - rank(other)).slice(0, MAX_ROWS);
  const names = new Set(shown.map(({ name }) => name));
  for (const name of rows.keys()) if (!names.has(name)) remove(name);
  for (const pin of shown) {
    if (!rows.has(pin.name)) rows.set(pin.name, list.appendChild(pinRow(pin.name)));
    fill(rows.get(pin.name), pin);
  }
  if (!keepsPlaces) arrange(shown.map(({ name }) => rows.get(name)));
  list.style.gridTemplateRows = lines ? `repeat(${lines}, var(--row))` : "";
  update(find("#pins .empty"), !shown.length && (pins.size ? "No name matches." : "None yet."));
  update(find("#pin-count"), shown.length < pins.size && `${whole(shown.length)} of ${whole(matches.length)}${wanted ? " that match" : ". Filter to find the rest."}`);
}

function arrange(ordered) {
  const focused = document.activeElement;
  lines = 0;
  for (const row of ordered) {
    if (list.children[lines] !== row) list.insertBefore(row, list.children[lines]);
    row.style.gridRow = ++lines;
  }
  if (document.activeElement !== focused) focused.focus({ preventScroll: true }); // its row was moved
}

function pinRow(name) {
  const onclick = ({ target }) => runOnce(target, problem, () => unpin(name));
  const read = () => pins.get(name).tokens && previewPin(name);
  return element(
    "li",
    { tabIndex: -1, style: { gridRow: ++lines } },
    element("button", { className: "read", onclick: read, title: name }, element("b", { className: "name", dir: "auto" }, name)),
    element("span", { className: "muted" }),
    element("button", { className: "unpin", onclick, ariaDescription: name }, "Unpin"),
    element("progress", { ariaLabel: "Computed" }),
  );
}

function fill(row, pin) {
  const [read, facts, unpinButton, bar] = row.children;
  update(facts, pin.progress ? progressText(pin.progress) : pinFacts(pin));
  read.toggleAttribute("disabled", !pin.tokens);
  unpinButton.toggleAttribute("hidden", !pin.tokens);
  bar.toggleAttribute("hidden", !pin.progress);
  if (pin.progress) bar.value = pin.progress.processed / (pin.progress.total || 1);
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
  row.remove();
  rows.delete(name);
}

filter.addEventListener("input", () => {
  render(false);
  list.scrollTop = 0;
});
