// Requests to the server, with the API key that this tab was given.

/** On a server with several models, the page's own query says which one it shows. */
const model = new URLSearchParams(location.search).get("model");
let open = new AbortController();

/** Aborts every open request, so that no reply brings back text that has been cleared. */
export function abortRequests() {
  open.abort();
  open = new AbortController();
}

/** A failure has the reply's `status`, which is 0 if none came. An aborted request fails with an AbortError. */
export async function call(method, path, body, signal) {
  const headers = { "content-type": "application/json", "x-trunkline-dashboard": "1" }; // keeps polls out of the log
  const key = sessionStorage.getItem("key");
  // A header holds bytes, and the server reads a key's as UTF-8.
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const either = AbortSignal.any([open.signal, signal].filter(Boolean));
  const url = new URL(path, location);
  if (model) url.searchParams.set("model", model);
  const response = await fetch(url, { method, headers, body: JSON.stringify(body), signal: either }).catch(throwUnreachable);
  if (response.ok) return response;
  const reply = await response.json().catch(() => ({}));
  const message = reply.error?.message ?? `the server answered ${response.status}`;
  throw Object.assign(new Error(message), { status: response.status, param: reply.error?.param });
}

export const fetchJson = async (...request) => (await call(...request)).json().catch(throwUnreachable);

/** Yields the JSON of each event in a stream, and throws if one is an error. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  const read = () => reader.read().catch(throwUnreachable);
  for (let chunk = await read(); !chunk.done; chunk = await read()) {
    const lines = (unfinished + chunk.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data:".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function throwUnreachable(error) {
  throw error.name === "AbortError" ? error : Object.assign(new Error("cannot reach the server"), { status: 0 });
}
