// Calls to the server. Every error from here has a message for the user, unless the caller itself aborted.
// Paths are relative to the page, so that it also works under a route prefix.
import { KeyProblem, apiKey } from "./key.js";

const CUT_OFF = "The connection to the server was lost before the reply was complete.";

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (/[^ -~]/.test(apiKey())) throw new KeyProblem("An API key holds only ASCII characters here.");
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  const response = await fetch(path, { ...options, headers }).catch((error) => {
    throw new Error(error.name === "TimeoutError" ? "The server does not answer." : "The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) {
    throw new KeyProblem(apiKey() ? "The server does not accept this API key." : "This server needs an API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(reasonIn(body) ?? `The server, or a proxy before it, failed with status ${response.status}.`);
}

const reasonIn = (body) => [body?.error?.message, body?.error].find((reason) => reason && typeof reason === "string");

function cutOff() {
  throw new Error(CUT_OFF);
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    throw new Error("The server, or a proxy before it, sent something that is not JSON.");
  }
}

const readJson = async (response) => parse(await response.text().catch(cutOff));

const post = ({ path, body }, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });

export const getJson = async (path) => readJson(await call(path, { signal: AbortSignal.timeout(15_000) }));

export const postJson = async (request, signal) => readJson(await post(request, signal));

export async function* postForEvents(request, signal) {
  const reader = (await post(request, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(cutOff);
    if (done) cutOff();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = parse(data);
      if (event.error) throw new Error(reasonIn(event) ?? "The server failed during the reply.");
      yield event;
    }
  }
}
