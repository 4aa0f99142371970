// Keeps the page up to date, and handles the key, the selection and pins.

import { drawCharts } from "./charts.js";
import { describe, drawIcicle } from "./icicle.js";
import { SOURCES, ask, attempt, bar, duration, element, find, missLine, short, sum, whole } from "./page.js";
import "./trial.js";

const PAUSE_MS = 1000;
const view = { outline: null, capacity: null, selected: null, zoomed: null, pins: null };
const blockOf = (id) => view.outline.blocks.find((block) => String(block.id) === id);

async function refreshActivity() {
  const activity = await ask("POST", "dashboard/activity");
  view.capacity = activity.capacity;
  find("main").hidden = false;
  find("#model").textContent = [activity.model, activity.backend, activity.tenant].filter(Boolean).join(" · ");
  find("#sign-out").hidden = !activity.tenant;
  find("#status").className = "";
  find("#status").textContent = "live";
  drawCharts(activity);
  if (find("#recent").contains(getSelection().anchorNode) && !getSelection().isCollapsed) return; // being copied
  find("#recent").replaceChildren(...activity.recent.map(requestRow));
  find("#recent-empty").hidden = activity.recent.length > 0;
}

function requestRow({ quote, prompt_tokens, cache, first_token_ms, age }) {
  const reused = sum(SOURCES, (source) => cache[source]);
  const note = (title, text) => element("span", { className: "muted", title }, text);
  return element(
    "li",
    { className: "request" },
    element("span", { className: "quote", title: quote }, quote),
    bar(SOURCES.map((source) => [source, cache[source] / prompt_tokens])),
    note("Prompt tokens reused", `${whole(reused)} of ${whole(prompt_tokens)}`),
    note("Time to first token", duration(first_token_ms / 1000)),
    note("How long ago", duration(Math.ceil(age))),
    missLine(cache.miss),
  );
}

async function refreshTree() {
  const [outline, pins] = await Promise.all([ask("POST", "dashboard/tree"), ask("GET", "v1/prefixes")]);
  view.outline = outline;
  drawTree();
  if (view.pins === JSON.stringify(pins)) return; // or a button could be replaced in the middle of a click
  view.pins = JSON.stringify(pins);
  find("#pins ul").replaceChildren(...pins.data.map(pinRow));
  find("#pins .empty").hidden = pins.data.length > 0;
}

function drawTree() {
  const { outline, capacity } = view;
  if (!outline || !capacity) return;
  const [selected, zoomed] = [blockOf(view.selected), blockOf(view.zoomed)];
  drawIcicle(find("#icicle"), outline, zoomed, view.selected);
  find("#tree-empty").hidden = outline.blocks.length > 0;
  find("#checkpoint-legend").hidden = !outline.blocks.some((block) => block.checkpoints.length);
  find("#zoom-out").hidden = !zoomed;
  find("#selection").hidden = !selected;
  find("#selection .facts").textContent = selected && describe(selected);
  find("#selection .quote").textContent = selected?.quote.trim();
  const meters = ["device", "host"].filter((tier) => capacity[tier]).map((tier) => {
    const used = outline[`${tier}_tokens`];
    return element("div", {}, tier, bar([[tier, used / capacity[tier]]]), `${short(used)} of ${short(capacity[tier])} tokens`);
  });
  find("#meters").replaceChildren(...meters);
}

function pinRow({ name, tokens, ttl }) {
  const onclick = () => attempt(find("#pins"), () => ask("DELETE", `v1/prefixes/${encodeURIComponent(name)}`).then(refreshTree));
  const facts = `${whole(tokens)} tokens${ttl ? `, ${duration(ttl)}` : ""}`;
  return element("li", {}, element("b", {}, name), element("span", { className: "muted" }, facts), element("button", { onclick }, "Unpin"));
}

/** A slow answer, as for a huge tree, is asked for less often. A hidden tab asks for nothing. */
async function poll(refresh) {
  const started = performance.now();
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    if (error.status === 401) return askForKey();
    find("#status").className = "lost";
    find("#status").textContent = error.status ? error.message : "cannot reach the server";
  }
  setTimeout(poll, Math.max(PAUSE_MS, 4 * Math.min(performance.now() - started, 5 * PAUSE_MS)), refresh);
}

function askForKey() {
  find("main").hidden = true;
  find("#sign-in").hidden = false;
  find("#sign-in .problem").textContent = sessionStorage.getItem("key") ? "That key is not valid." : "";
  find("#sign-in input").focus();
}

// Reloading leaves nothing of the last tenant's on the page.
function useKey(key) {
  sessionStorage.setItem("key", key);
  location.reload();
}

function change(choices) {
  Object.assign(view, choices);
  drawTree();
}

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(event.target.elements.key.value.trim());
});
find("#sign-out").addEventListener("click", () => useKey(""));
find("#icicle").addEventListener("click", ({ target }) => change({ selected: target.closest("button")?.value }));
find("#zoom-in").addEventListener("click", () => change({ zoomed: view.selected }));
find("#zoom-out").addEventListener("click", () => change({ zoomed: null }));
find("#selection").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(event.target, async () => {
    await ask("POST", "dashboard/pin", { block: Number(view.selected), name: event.target.elements.pin.value });
    event.target.reset();
    await refreshTree();
  });
});
addEventListener("resize", drawTree);

await poll(refreshActivity);
if (find("#sign-in").hidden) poll(refreshTree);
