// The tree's card: selecting a block, zooming, pinning and flushing.

import { confirmAction, clear, clearProblems, isDialogOpen, runOnce } from "./actions.js";
import { describe, renderIcicle } from "./icicle.js";
import { bar, element, find, quotation, short, update } from "./page.js";
import { fetchJson } from "./server.js";

const EMPTY = { blocks: [], tokens: 0, device_tokens: 0, host_tokens: 0 };
const icicle = find("#icicle");
const form = find("#selection");
const nameField = form.elements.pin;
const problem = find("#tree .problem");

let snapshot = null;
let capacity = {};
// Each choice is a prefix, which stays the same tokens while blocks grow, split and merge.
// It has the `block` as the user saw it, and the id of the one that now holds its last token.
const choices = { selected: null, zoomed: null };
let pressed = null; // the block that was under the pointer when its button went down

const blockOf = (id) => snapshot?.blocks.find((block) => block.id === id);
const blockAt = (target) => blockOf(Number(target.closest(".block")?.value));

export async function refreshTree(signal) {
  const asked = { ...choices };
  const answer = await fetchJson("POST", "dashboard/tree", { selected: asked.selected?.prefix, zoomed: asked.zoomed?.prefix }, signal);
  snapshot = answer;
  for (const [role, choice] of Object.entries(asked)) {
    if (choice) Object.assign(choice, { holder: answer[role], gone: !(role in answer) });
  }
  const typing = nameField.value || form.contains(document.activeElement);
  if (choices.selected?.gone && !typing) choices.selected = null;
  if (choices.zoomed?.gone) choices.zoomed = null;
  render();
}

export function setCapacity(tokensByTier) {
  capacity = tokensByTier;
}

export function forgetTree() {
  snapshot = pressed = choices.selected = choices.zoomed = null;
  render();
}

function render() {
  const shown = snapshot ?? EMPTY;
  const { selected, zoomed } = choices;
  const focused = document.activeElement;
  const holder = blockOf(selected?.holder);
  renderIcicle(icicle, shown, blockOf(zoomed?.holder), holder && { ...selected.block, holder });
  find("#tree-empty").hidden = !snapshot || snapshot.blocks.length > 0;
  find("#checkpoint-legend").hidden = !shown.blocks.some((block) => block.checkpoints.length);
  find("#zoom-out").hidden = !zoomed;
  find("#selection-hint").hidden = !!selected;
  form.hidden = !selected;
  update(find("#selection .facts"), selected && facts(selected, holder));
  update(find("#selection .excerpt"), selected && Object.assign(quotation(selected.block.quote), { title: selected.block.quote }));
  const meters = ["device", "host"].filter((tier) => capacity[tier]).map((tier) => {
    const used = shown[`${tier}_tokens`];
    return element("div", {}, tier, bar([[tier, used / capacity[tier]]]), `${short(used)} of ${short(capacity[tier])} tokens`);
  });
  update(find("#meters"), ...meters);
  if (!focused.checkVisibility()) (icicle.querySelector(".selected") ?? icicle).focus({ preventScroll: true });
}

function facts({ block, gone }, holder) {
  const { start, end } = block;
  return describe(gone ? { start, end, tier: "gone" } : { ...holder, start, end });
}

function select(block) {
  choices.selected = block ? { block, prefix: { digest: block.digest, length: block.end }, holder: block.id } : null;
  clear(problem);
  render();
}

function zoom(block) {
  choices.zoomed = block ? { prefix: { digest: block.id, length: block.start + 1 }, holder: block.id } : null;
  render();
}

async function pin({ prefix }, name) {
  try {
    await fetchJson("POST", "dashboard/pin", { prefix, name });
  } catch (error) {
    if (error.status !== 412) throw error;
    const consequence = `${error.message}. It will be unpinned, and the selection pinned in its place.`;
    if (!(await confirmAction("Replace this pin?", name, consequence, "Replace"))) return;
    await fetchJson("POST", "dashboard/pin", { prefix, name, replace: true });
  }
  if (nameField.value === name) form.reset(); // or the next one is being typed
  dispatchEvent(new Event("cachechange"));
}

async function flush() {
  const consequence = "All that is not pinned will be erased from every tier and every model, the disk included, and so will the list of requests.";
  if (!(await confirmAction("Flush the cache?", "", consequence, "Flush"))) return;
  await fetchJson("POST", "flush_cache").finally(() => dispatchEvent(new Event("cachechange")));
}

// Not `click`, whose target is neither block if the tree is redrawn while the button is down.
icicle.addEventListener("mousedown", ({ target, button, offsetX }) => {
  const onScrollbar = target === icicle && offsetX >= icicle.clientWidth;
  pressed = button === 0 && !onScrollbar ? { block: blockAt(target) } : null;
});
icicle.addEventListener("mouseleave", () => (pressed = null));
icicle.addEventListener("mouseup", ({ detail }) => {
  if (pressed && detail === 1) select(pressed.block);
  pressed = null;
});
icicle.addEventListener("click", ({ target, detail }) => {
  if (detail > 0) return;
  select(blockAt(target)); // by the keyboard, from where the form may be 80 stops away
  nameField.focus();
});
addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing || isDialogOpen()) return;
  if (form.contains(document.activeElement)) icicle.querySelector(".selected")?.focus();
  form.reset();
  clearProblems();
  select(null);
});
find("#zoom-in").addEventListener("click", () => zoom(blockOf(Number(icicle.querySelector(".selected")?.value))));
find("#zoom-out").addEventListener("click", () => zoom(null));
find("#flush").addEventListener("click", ({ target }) => runOnce(target, problem, flush));
form.addEventListener("input", () => clear(problem));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  runOnce(find("#selection .primary"), problem, () => pin(choices.selected, nameField.value));
});
addEventListener("resize", render);
