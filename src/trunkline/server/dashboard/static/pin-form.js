// The form that adds a pin. Closing it keeps what was typed, and lets a pin that is being computed go on.

import { attempt, clear, confirmAction, runOnce, showProblem } from "./actions.js";
import { normalized, readFiles } from "./documents.js";
import { counted, find, progressText, update } from "./page.js";
import { showFirst } from "./pins.js";
import { call, events, fetchJson } from "./server.js";

const dialog = find("#pin-form");
const form = find("#pin-form form");
const fields = form.elements;
const submit = find("#pin-form .primary");
const problem = find("#pin-form .problem");
const cardProblem = find("#pins .problem");
const progress = find("#pin-form progress");

let chosen = null; // what `readFiles` gave. It takes the place of the pasted text.
let reading = Promise.resolve();
let pinning = new AbortController();

export function offerDisk(hasDisk) {
  const [device, disk] = fields.keep;
  disk.disabled = !hasDisk;
  if (!hasDisk) device.checked = true;
  find("#no-disk").hidden = hasDisk;
}

export function forgetPinForm() {
  pinning.abort();
  reading = Promise.resolve();
  dialog.close();
  form.reset();
  showFiles(null);
  clear(problem);
}

function showFiles(files) {
  chosen = files;
  fields.text.hidden = fields.text.disabled = !!files;
  find("#chosen-files").hidden = find("#drop-files").hidden = !files;
  update(find("#chosen-files p"), files && counted(files.names.length, "file") + (files.leftOut ? `, without ${files.leftOut} empty or hidden` : ""));
  update(find("#chosen-files .name"), files?.names.join("\n"));
}

async function chooseFiles(files) {
  const own = (reading = readFiles(files));
  const read = await own;
  if (own !== reading) return; // others have been chosen since, or the form has been cleared
  showFiles(read);
  if (files.length === 1) fields.pin.value ||= files[0].name.replace(/(.)\.[^.]*$/, "$1");
}

async function add() {
  const { signal } = (pinning = new AbortController());
  await reading.catch(() => {}); // its failure has been shown
  const name = fields.pin.value.trim();
  const content = chosen?.text ?? normalized(fields.text.value);
  if (!name || !content) throw new Error(name ? "Paste some text, or choose files." : "Give the pin a name.");
  const body = { name, messages: [{ role: "system", content }], keep: fields.keep.value, stream: true };
  try {
    if (!(await mayUse(name, signal))) return;
    setBusy(true);
    await follow(await call("POST", "v1/prefixes", body, signal));
  } catch (error) {
    if (!dialog.open && error.name !== "AbortError") showProblem(cardProblem, new Error(`${JSON.stringify(name)} was not added: ${error.message}`));
    throw error;
  } finally {
    setBusy(false);
    dispatchEvent(new Event("cachechange"));
  }
  forgetPinForm();
  showFirst(name);
}

/** Asks the server, since the list on the page may be seconds old. */
async function mayUse(name, signal) {
  const { data, computing } = await fetchJson("GET", "v1/prefixes", undefined, signal);
  const rival = [...computing, ...data].find((pin) => pin.name === name);
  if (!rival) return true;
  const consequence = `A pin of ${counted(rival.tokens ?? rival.total, "token")} has this name. Requests that name it will get the new text.`;
  return confirmAction("Replace this pin?", name, consequence, "Replace");
}

async function follow(response) {
  for await (const { prompt_progress, tokens } of events(response)) {
    if (tokens !== undefined) return;
    progress.value = prompt_progress.processed / prompt_progress.total;
    update(find("#pin-progress span"), progressText(prompt_progress));
  }
  throw new Error("the server's reply ended early");
}

function setBusy(isBusy) {
  if (isBusy && dialog.open) submit.focus(); // a field that is disabled would drop the focus
  if (!isBusy && document.activeElement === find("#cancel-pin")) fields.close.focus();
  find("#pin-form fieldset").disabled = isBusy;
  find("#pin-progress").style.visibility = find("#cancel-pin").style.visibility = isBusy ? "visible" : "";
  progress.removeAttribute("value");
  update(find("#pin-progress span"), "waiting");
}

find("#add-pin").addEventListener("click", () => {
  clear(cardProblem);
  dialog.showModal();
});
fields.close.addEventListener("click", () => dialog.close());
find("#cancel-pin").addEventListener("click", () => pinning.abort());
find("#choose-files").addEventListener("click", () => fields.files.click());
find("#drop-files").addEventListener("click", () => {
  showFiles(null);
  fields.text.focus();
});
fields.files.addEventListener("change", () => {
  const files = [...fields.files.files];
  fields.files.value = ""; // or a file that has been mended could not be chosen again
  if (files.length) attempt(problem, () => chooseFiles(files));
});
form.addEventListener("input", () => clear(problem));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  runOnce(submit, problem, add);
});
