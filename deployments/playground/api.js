// Paths are relative to the page, so that it also works under a route prefix.
import { byId } from "./dom.js";

export const apiKey = () => byId("key").value.trim();

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json" };
  if (/[^ -~]/.test(apiKey())) throw new Error("An API key holds only ASCII characters here.");
  if (apiKey()) headers.Authorization = `Bearer ${apiKey()}`;
  let response;
  try {
    response = await fetch(path, { ...options, headers });
  } catch (error) {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  }
  if (response.ok) return response;
  if (response.status === 401) {
    throw new Error(apiKey() ? "The server does not accept this API key." : "This server needs an API key.");
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error?.message ?? error ?? `The server answered with status ${response.status}.`);
}

const post = ({ path, body }, signal) => call(path, { method: "POST", body: JSON.stringify(body), signal });

export const getJson = async (path) => (await call(path, { signal: AbortSignal.timeout(15_000) })).json();

export const postJson = async (request, signal) => (await post(request, signal)).json();

export async function* postForEvents(request, signal) {
  const reader = (await post(request, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}
