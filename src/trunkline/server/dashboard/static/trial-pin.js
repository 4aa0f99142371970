// The menu of pins in "Try a prompt".

import { element, find, update } from "./page.js";

const form = find("#trial");
const menu = form.elements.prefix;
const options = new Map(); // by name
let names = new Set(); // as last listed

/** A chosen pin that has gone stays chosen, and is marked, so that no prompt is sent without it unawares. */
export function offerPins(pins) {
  names = new Set(pins.map(({ name }) => name));
  let above = menu.firstElementChild;
  for (const name of names) {
    if (!options.has(name)) menu.insertBefore(option(name), above.nextSibling);
    above = options.get(name);
  }
  dropGone();
}

export function choosePin(name) {
  if (!options.has(name)) menu.append(option(name));
  menu.value = name;
  menu.dispatchEvent(new Event("input", { bubbles: true }));
  form.elements.prompt.focus();
}

export function forgetChosenPin() {
  menu.value = "";
  offerPins([]);
}

function option(name) {
  options.set(name, element("option", { value: name }, name));
  return options.get(name);
}

function dropGone() {
  const chosen = menu.value;
  for (const [name, entry] of options) {
    if (names.has(name) || name === chosen) continue;
    entry.remove();
    options.delete(name);
  }
  const isGone = chosen && !names.has(chosen);
  if (chosen) update(options.get(chosen), isGone ? `(removed) ${chosen}` : chosen);
  menu.classList.toggle("gone", !!isGone);
}

menu.addEventListener("input", dropGone);
