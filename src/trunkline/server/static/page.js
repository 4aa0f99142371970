// What the page's parts share. Text reaches the document only as text nodes.

export const find = (selector) => document.querySelector(selector);
export const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
export const percent = (share) => `${100 * share}%`;
export const whole = new Intl.NumberFormat("en").format;
export const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format;
export const SOURCES = ["device", "in_flight", "host", "disk", "shared"];

export function element(tag, { style, ...properties }, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.style, style);
  made.append(...children.filter(Boolean));
  return made;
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

export function missLine(miss) {
  if (!miss) return null;
  const label = `${miss.reason.replace("_", " ")} at ${whole(miss.at_token)}`;
  return element("p", { className: "miss" }, element("b", { className: miss.reason }, label), miss.detail);
}

export async function call(method, path, body, signal) {
  const headers = { "content-type": "application/json" };
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the server reads a key's as UTF-8.
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  throw Object.assign(new Error(reply.error?.message ?? response.statusText), { status: response.status });
}

export const ask = async (...request) => (await call(...request)).json();

/** Runs a user's action, and shows its failure inside `section`. */
export async function attempt(section, action) {
  const problem = section.querySelector(".problem");
  problem.textContent = "";
  try {
    await action();
  } catch (error) {
    if (error.name !== "AbortError") problem.textContent = error.message;
  }
}
