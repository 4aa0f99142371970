// Helpers for the DOM and for formatting. Text reaches the document only as text nodes.

export const find = (selector) => document.querySelector(selector);
export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
export const percent = (share) => `${100 * share}%`;
export const whole = new Intl.NumberFormat("en").format;
export const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
export const SOURCES = ["device", "in_flight", "host", "disk", "shared"];

export function element(tag, { style, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  made.append(...children.filter(Boolean));
  return made;
}

/** As `replaceChildren`, but what has not changed stays, and so does text that the user has selected in it. */
export function update(parent, ...children) {
  const nodes = children.filter(Boolean).map((child) => (child instanceof Node ? child : new Text(child)));
  for (const [index, node] of nodes.entries()) {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old instanceof Element && old.cloneNode().isEqualNode(node.cloneNode())) update(old, ...node.childNodes);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  }
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 90) return `${Number(seconds.toFixed(1))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

/** `shares` maps a class name to its part of the width. */
export function bar(shares) {
  const parts = shares.map(([className, share]) => element("i", { className, style: { width: percent(share) } }));
  return element("div", { className: "bar" }, ...parts);
}

/** Gives each piece and each `separator` its own text direction. The longest piece sets the overall direction. */
function isolated(text, separator) {
  const parts = text.split(separator);
  const lengths = parts.map((part, index) => (index % 2 ? 0 : part.length));
  const longest = lengths.indexOf(Math.max(...lengths));
  return parts.map((part, index) => (index === longest ? part : part && element("bdi", {}, part)));
}

/** An excerpt in a paragraph of its own, so that its control characters cannot affect the text around it. */
export function quotation(text, style) {
  return element("div", { className: "quote", dir: "auto", style }, ...isolated(text, /( · |\n)/));
}

const QUOTED = /('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")/;
const ESCAPE = /(\\(?:x..|u.{4}|U.{8}|.))/;
const CONTROL_TOKEN = /(<[|｜/a-z][^<>\s\\]*>?|\[\/?[A-Z_]+\]?)/; // the quote's end may have cut it short

/**
 * A message from the server, with each quotation in its own text direction. The server has escaped control characters.
 * Control tokens, and the turns between them, follow one another from left to right.
 */
export function sentence(text) {
  const turns = (quoted) => quoted.split(CONTROL_TOKEN).map((part) => part && element("bdi", {}, ...isolated(part, ESCAPE)));
  return text.split(QUOTED).flatMap((part, index) => (index % 2 ? [part[0], ...turns(part.slice(1, -1)), part[0]] : part));
}

export const reusedTokens = (cache) => sum(SOURCES, (source) => cache[source]);
export const sourcesBar = (cache, promptTokens) => bar(SOURCES.map((source) => [source, cache[source] / promptTokens]));

export const pinFacts = ({ tokens, keep, ttl }) => [counted(tokens, "token"), keep, ttl && duration(ttl)].filter(Boolean).join(" · ");
export const progressText = ({ processed, total }) => `${whole(processed)} of ${counted(total, "token")}`;

export function truncationLine({ truncated_messages }) {
  if (!truncated_messages) return null;
  return element("p", { className: "truncation" }, element("b", {}, "truncated"), `${counted(truncated_messages, "message")} left out`);
}

export function missLine(miss) {
  if (!miss) return null;
  const label = `${miss.reason.replace("_", " ")} at ${whole(miss.at_token)}`;
  return element("p", { className: "miss" }, element("b", { className: miss.reason }, label), ...sentence(miss.detail));
}
