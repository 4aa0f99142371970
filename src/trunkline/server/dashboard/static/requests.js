// The list of recent requests.

import { duration, element, find, missLine, quotation, reusedTokens, sourcesBar, truncationLine, update, whole } from "./page.js";

const list = find("#recent");
const rows = new Map(); // by the request's number. A row stays, so its text can be copied while others arrive.

export function renderRequests(recent) {
  const numbers = new Set(recent.map(({ number }) => number));
  for (const [number, row] of rows) {
    if (numbers.has(number)) continue;
    row.remove();
    rows.delete(number);
  }
  let below = null;
  for (const request of recent.toReversed()) {
    if (!rows.has(request.number)) rows.set(request.number, list.insertBefore(element("li", { className: "request", role: "row" }), below));
    below = rows.get(request.number);
    update(below, ...cells(request));
  }
  find("#recent-empty").hidden = recent.length > 0;
}

function cells({ quote, prompt_tokens, cache, first_token_ms, age }) {
  const figure = (text) => element("span", { className: "muted" }, text);
  return [
    Object.assign(quotation(quote), { title: quote }),
    sourcesBar(cache, prompt_tokens),
    figure(`${whole(reusedTokens(cache))} of ${whole(prompt_tokens)}`),
    figure(duration(first_token_ms / 1000)),
    figure(duration(Math.ceil(age))),
    missLine(cache.miss),
    truncationLine(cache),
  ].map((cell) => cell && Object.assign(cell, { role: "cell" }));
}
