// The dialog that shows how a pin begins.

import { attempt, clear } from "./actions.js";
import { counted, element, find, pinFacts, update } from "./page.js";
import { fetchJson } from "./server.js";
import { choosePin } from "./trial-pin.js";

const SHOWN_CHARS = 2000;
const SHOWN_TOKENS = 500;
const SHOWN_MESSAGES = 20;

const dialog = find("#pin-preview");
const opening = find("#pin-preview .opening");
const problem = find("#pin-preview .problem");
const heading = find("#pin-preview h2");
let loading = new AbortController();

export function previewPin(name) {
  forgetPreview();
  const { signal } = (loading = new AbortController());
  update(heading, name);
  dialog.showModal();
  attempt(problem, async () => {
    const pin = await fetchJson("GET", `v1/prefixes/${encodeURIComponent(name)}`, undefined, signal);
    const parts = pin.messages ? chatParts(pin.messages) : [await promptPart(pin.prompt, signal)];
    update(find("#pin-preview .muted"), pinFacts(pin), pin.tools?.length && ` · ${counted(pin.tools.length, "tool")}`);
    update(opening, ...parts.flatMap(({ label, text }) => [element("b", {}, label), element("div", { dir: "auto" }, text)]));
  });
}

export function forgetPreview() {
  loading.abort();
  dialog.close();
  for (const part of [heading, find("#pin-preview .muted"), opening]) update(part);
  clear(problem);
}

function chatParts(messages) {
  const parts = [];
  let room = SHOWN_CHARS;
  for (const { role, content, tool_calls } of messages.slice(0, SHOWN_MESSAGES)) {
    const pieces = Array.isArray(content) ? content.map((part) => part.text) : [content];
    const text = [...pieces, tool_calls && JSON.stringify(tool_calls)].filter(Boolean).join("\n");
    parts.push({ label: role, text: clipped(text, room) });
    if ((room -= text.length) <= 0) break;
  }
  const more = messages.length - parts.length;
  return more ? [...parts, { label: `and ${counted(more, "more message")}` }] : parts;
}

/** A pin that was made from the tree has only token ids. */
async function promptPart(prompt, signal) {
  const label = "plain prompt";
  if (typeof prompt === "string") return { label, text: clipped(prompt, SHOWN_CHARS) };
  const { prompt: text } = await fetchJson("POST", "detokenize", { tokens: prompt.slice(0, SHOWN_TOKENS) }, signal);
  return { label, text: prompt.length > SHOWN_TOKENS ? `${text.replace(/\ufffd+$/, "")}…` : text };
}

/** Cuts between whole characters. */
function clipped(text, length) {
  if (text.length <= length) return text;
  return `${text.slice(0, new Intl.Segmenter().segment(text.slice(0, length + 2)).containing(length).index)}…`;
}

find("#pin-preview [value=close]").addEventListener("click", forgetPreview);
find("#pin-preview [value=try]").addEventListener("click", () => {
  const name = heading.textContent;
  forgetPreview();
  choosePin(name);
});
dialog.addEventListener("close", () => dialog.open || forgetPreview()); // by Escape
