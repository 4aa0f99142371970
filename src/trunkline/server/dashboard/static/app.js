// Polls the server, shows its status, handles the API key, and clears text that may no longer be shown.

import { clearProblems, closeDialog } from "./actions.js";
import { renderCharts } from "./charts.js";
import { element, find, update } from "./page.js";
import { forgetPinForm, offerDisk } from "./pin-form.js";
import { forgetPreview } from "./pin-preview.js";
import { forgetPins, renderPins } from "./pins.js";
import { renderRequests } from "./requests.js";
import { abortRequests, fetchJson } from "./server.js";
import { forgetTree, refreshTree, setCapacity } from "./tree.js";
import { forgetChosenPin, offerPins } from "./trial-pin.js";
import { forgetReply } from "./trial.js";

const PAUSE_MS = 1000;
const OVERDUE_MS = 3000; // an idle engine reports every second, and the front end answers at once
const GIVE_UP_MS = 10000; // a connection may have died silently

const errors = { server: null, replicas: null, engine: null, tree: null, pins: null }; // the first one explains the others
let shown = null; // the tenant and the epoch of the text on the page
// Apart, because the tree waits for the engine's step, and a pin's progress should not.
const views = { tree: { refresh: refreshTree, dueAt: 0 }, pins: { refresh: refreshPins, dueAt: 0 } };
let timer;
const polls = { server: new AbortController(), tree: new AbortController(), pins: new AbortController() };

/** Aborts the source's pending request first, so that an old reply never overwrites a newer one. */
async function poll(source, refresh, then) {
  polls[source].abort();
  const { signal } = (polls[source] = new AbortController());
  try {
    await refresh(signal);
    report(source, null);
  } catch (error) {
    if (error.status === 401) askForKey();
    else if (error.name !== "AbortError") report(source, error.message);
  }
  if (!signal.aborted) then();
}

/** The front end answers this by itself, so it goes on while the engine is stuck. A hidden tab asks for nothing. */
function pollServer() {
  clearTimeout(timer);
  if (!document.hidden) poll("server", refreshActivity, () => (timer = setTimeout(pollServer, PAUSE_MS)));
}

/** A slow answer, as for a huge tree, is asked for less often. */
function pollView(source, view) {
  const started = performance.now();
  view.dueAt = Infinity;
  poll(source, view.refresh, () => (view.dueAt = performance.now() + Math.min(4 * (performance.now() - started), 5 * PAUSE_MS)));
}

async function refreshPins(signal) {
  const listing = await fetchJson("GET", "v1/prefixes", undefined, signal);
  renderPins(listing);
  offerPins(listing.data);
}

async function refreshActivity(signal) {
  const overdue = setTimeout(report, OVERDUE_MS, "server", "the server does not answer");
  const limit = AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP_MS)]);
  const activity = await fetchJson("POST", "dashboard/activity", {}, limit).finally(() => clearTimeout(overdue));
  const { tenant, epoch, engine, replicas } = activity;
  const stale = errors.server || epoch !== shown?.epoch;
  if (tenant !== shown?.tenant) forgetTenant();
  else if (epoch !== shown.epoch) forgetText();
  shown = { tenant, epoch };
  find("#sign-in").hidden = true;
  find("main").hidden = false;
  find("#sign-out").hidden = !tenant;
  offerModels(activity.models, activity.model);
  const names = [activity.models.length === 1 && activity.model, activity.backend, tenant].filter(Boolean).map((name) => element("bdi", {}, name));
  update(find("#model"), ...names.flatMap((name) => [" · ", name]).slice(1));
  setCapacity(activity.capacity);
  offerDisk(activity.stores.disk);
  renderCharts(activity);
  renderRequests(activity.recent);
  report("replicas", replicas?.missing ? `${replicas.missing} of ${replicas.all} replicas missing` : null);
  const silent = 1000 * engine.silent_seconds > OVERDUE_MS;
  report("engine", engine.ended_because ?? (silent ? `no word from the engine for ${Math.floor(engine.silent_seconds)} s` : null));
  for (const [source, view] of Object.entries(views)) if (stale || performance.now() >= view.dueAt) pollView(source, view);
}

function offerModels(names, current) {
  const menu = find("#choose-model");
  menu.hidden = names.length === 1;
  if (JSON.stringify(names) === JSON.stringify([...menu.options].map((option) => option.value))) return; // it may be open
  menu.replaceChildren(...names.map((name) => new Option(name, name, name === current, name === current)));
}

function report(source, message) {
  const current = () => Object.values(errors).find(Boolean);
  const before = current();
  errors[source] = message;
  if (before && !current()) clearProblems(502, 503, 504);
  if (source === "server" && !message) clearProblems(0, 401);
  const status = current() ?? (shown ? "live" : "");
  update(find("#status"), status);
  find("#status").title = status;
  document.body.classList.toggle("lost", !!current());
}

/** After a flush or a restart. */
function forgetText() {
  closeDialog();
  forgetTree();
  forgetReply();
  renderRequests([]);
  clearProblems(404);
}

function forgetTenant() {
  shown = null;
  abortRequests();
  forgetText();
  forgetPins();
  forgetPinForm();
  forgetPreview();
  forgetChosenPin();
  clearProblems();
  for (const form of document.forms) form.reset();
  for (const figure of document.querySelectorAll(".figures .card > div, #model, #meters")) figure.replaceChildren();
  find("main").hidden = find("#sign-out").hidden = find("#choose-model").hidden = true;
}

/** Polling goes on, since the server may come back with this key, or with none. */
function askForKey() {
  const form = find("#sign-in");
  if (form.hidden) {
    forgetTenant();
    form.hidden = false;
    form.elements.key.focus();
  }
  update(find("#sign-in .problem"), sessionStorage.getItem("key") && !form.elements.key.value && "That key is not valid.");
  for (const source of Object.keys(errors)) report(source, null);
}

function useKey(key) {
  sessionStorage.setItem("key", key);
  forgetTenant();
  find("#sign-in").hidden = false;
  find("#sign-in input").focus();
  update(find("#sign-in .problem"));
  for (const source of Object.keys(views)) report(source, null);
  pollServer();
}

function refreshAll() {
  for (const [source, view] of Object.entries(views)) {
    polls[source].abort();
    view.dueAt = 0;
  }
  pollServer();
}

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(event.target.elements.key.value.trim());
});
find("#sign-in").addEventListener("input", () => update(find("#sign-in .problem")));
find("#sign-out").addEventListener("click", () => useKey(""));
find("#choose-model").addEventListener("change", ({ target }) => {
  location.search = new URLSearchParams({ model: target.value });
  for (const option of target.options) option.selected = option.defaultSelected; // for a return by the Back button
});
addEventListener("cachechange", refreshAll);
document.addEventListener("visibilitychange", refreshAll);

refreshAll();
