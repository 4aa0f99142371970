// The box to try a prompt.

import { attempt, clear } from "./actions.js";
import { element, find, missLine, reusedTokens, sourcesBar, whole } from "./page.js";
import { fetchJson, call, throwUnreachable } from "./server.js";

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
  const { system, prompt, raw } = Object.fromEntries(new FormData(form));
  const messages = [system && { role: "system", content: system }, { role: "user", content: prompt }].filter(Boolean);
  const body = raw ? { prompt: [system, prompt].filter(Boolean).join("\n") } : { messages };
  attempt(problem, () => (event.submitter?.value === "explain" ? explain : send)(body, running.signal));
});

async function explain(body, signal) {
  const { prompt_tokens, cache } = await fetchJson("POST", "v1/cache/explain", body, signal);
  showReuse("would be", prompt_tokens, cache);
}

async function send(body, signal) {
  const path = body.messages ? "v1/chat/completions" : "v1/completions";
  const options = { max_tokens: 128, stream: true, stream_options: { include_usage: true } };
  for await (const { error, choices, usage, cache } of events(await call("POST", path, { ...body, ...options }, signal))) {
    if (error) throw new Error(error.message);
    find("#reply").append(choices[0]?.delta?.content ?? choices[0]?.text ?? "");
    if (usage) showReuse("were", usage.prompt_tokens, cache);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  const read = () => reader.read().catch(throwUnreachable);
  for (let chunk = await read(); !chunk.done; chunk = await read()) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data:".length)));
  }
}

function showReuse(verb, promptTokens, cache) {
  find("#reuse").replaceChildren(
    element("p", { className: "muted" }, `${whole(reusedTokens(cache))} of ${whole(promptTokens)} prompt tokens ${verb} reused`),
    sourcesBar(cache, promptTokens),
    missLine(cache.miss) ?? "",
  );
}
