import { postForEvents, postJson } from "./api.js";
import { element } from "./dom.js";
import { readSettings } from "./settings.js";
import { Reply, question } from "./turns.js";

const STREAM = { stream: true, stream_options: { include_usage: true } };

function userMessage(text, attachments) {
  const media = attachments.map(({ kind, url }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url } }));
  return { role: "user", content: media.length ? [...media, ...(text ? [{ type: "text", text }] : [])] : text };
}

// The turns with one model in one mode: "chat", "completion" or "handler". Only a chat has a history.
export class Conversation {
  root = element("div");
  lastRequest = null;
  #history = [];
  #controller = null;
  #onChange;

  constructor(model, mode, onChange) {
    this.model = model;
    this.mode = mode;
    this.#onChange = onChange;
  }

  get running() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
  }

  request(text, attachments) {
    if (this.mode === "chat") return this.#chatRequest([userMessage(text, attachments)]);
    if (attachments.length) throw new Error("Images and videos go only to a vision model, in chat mode.");
    if (this.mode === "handler") {
      return { path: `models/${this.model.id}`, body: text.trim().startsWith("{") ? JSON.parse(text) : { inputs: text } };
    }
    const { options } = readSettings(this.mode);
    return { path: "v1/completions", body: { model: this.model.id, prompt: text, ...options, ...STREAM } };
  }

  // Throws if the request cannot be made. Otherwise resolves, once the reply ends, to whether it was answered.
  send(text, attachments) {
    const request = this.request(text, attachments);
    const continues = this.mode === "completion" && this.model.family !== "seq2seq";
    if (!continues) this.root.append(question(text, attachments));
    return this.#exchange(request, [userMessage(text, attachments)], continues ? text : "");
  }

  #chatRequest(added) {
    const { options, system } = readSettings(this.mode);
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...this.#history, ...added];
    return { path: "v1/chat/completions", body: { model: this.model.id, messages, ...options, ...STREAM } };
  }

  async #exchange(request, added, lead) {
    const { id, state } = this.model;
    const reply = new Reply(id, { asleep: `Waking ${id}…`, loading: `Waiting for ${id} to load…` }[state] ?? "", lead);
    const open = this.root.querySelector(".results fieldset:enabled");
    if (open) open.disabled = true;
    this.root.append(reply.root);
    this.lastRequest = request;
    const { signal } = (this.#controller = new AbortController());
    this.#onChange();
    let answered = true;
    try {
      if (this.mode === "handler") reply.showJson(await postJson(request, signal));
      else for await (const event of postForEvents(request, signal)) reply.addEvent(event);
      reply.finish();
    } catch (error) {
      if (signal.aborted) reply.finish("stopped");
      else reply.fail(error.message);
      answered = signal.aborted;
    }
    // A failed turn is left out of the history, since resending it would make every later request fail.
    if (answered && this.mode === "chat") this.#remember(added, reply);
    if (!answered && open) open.disabled = false;
    this.#controller = null;
    this.#onChange(reply.text || reply.calls.map((call) => `Tool call: ${call.function.name}.`).join(" "));
    return answered;
  }

  #remember(added, reply) {
    const message = { role: "assistant", content: reply.text };
    if (reply.reasoning) message.reasoning_content = reply.reasoning;
    if (reply.calls.length) {
      message.tool_calls = reply.calls;
      reply.askForResults((results) => this.#sendResults(results));
    }
    this.#history.push(...added, message);
  }

  #sendResults(results) {
    try {
      this.#exchange(this.#chatRequest(results), results);
    } catch (error) {
      this.root.append(element("p", { className: "problem", role: "alert" }, error.message));
    }
  }
}
