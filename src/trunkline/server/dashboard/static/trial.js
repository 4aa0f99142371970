// The box to try a prompt.

import { attempt, clear } from "./actions.js";
import { element, find, missLine, reusedTokens, sourcesBar, truncationLine, whole } from "./page.js";
import { call, events, fetchJson } from "./server.js";

const form = find("#trial");
const problem = find("#trial .problem");
let running = new AbortController();

export function forgetReply() {
  running.abort();
  find("#reply").replaceChildren();
  find("#reuse").replaceChildren();
}

form.addEventListener("input", () => clear(problem));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  forgetReply();
  running = new AbortController();
  const { prefix, system, prompt, raw } = Object.fromEntries(new FormData(form));
  const messages = [system && { role: "system", content: system }, { role: "user", content: prompt }].filter(Boolean);
  const body = raw ? { prompt: [system, prompt].filter(Boolean).join("\n") } : { messages };
  if (prefix) body.prefix = prefix;
  attempt(problem, () => (event.submitter?.value === "explain" ? explain : send)(body, running.signal).catch(throwInPageTerms));
});

/** The server's advice about a pin is for those who write requests. */
function throwInPageTerms(error) {
  if (error.param === "prefix" && error.status === 404) error.message = "That pin has been removed. Choose another, or none.";
  if (error.param === "prefix" && error.status === 400) error.message = "That pin is a plain prompt. To continue it, tick “No chat template”.";
  throw error;
}

async function explain(body, signal) {
  const { prompt_tokens, cache } = await fetchJson("POST", "v1/cache/explain", body, signal);
  showReuse("would be", prompt_tokens, cache);
}

async function send(body, signal) {
  const path = body.messages ? "v1/chat/completions" : "v1/completions";
  const options = { max_tokens: 128, stream: true, stream_options: { include_usage: true } };
  for await (const { choices, usage, cache } of events(await call("POST", path, { ...body, ...options }, signal))) {
    find("#reply").append(choices[0]?.delta?.content ?? choices[0]?.text ?? "");
    if (usage) showReuse("were", usage.prompt_tokens, cache);
  }
}

function showReuse(verb, promptTokens, cache) {
  find("#reuse").replaceChildren(
    element("p", { className: "muted" }, `${whole(reusedTokens(cache))} of ${whole(promptTokens)} prompt tokens ${verb} reused`),
    sourcesBar(cache, promptTokens),
    missLine(cache.miss) ?? "",
    truncationLine(cache) ?? "",
  );
}
