import { postForEvents, postJson } from "./api.js";
import { splitCandidates } from "./candidates.js";
import { element, showProblem } from "./dom.js";
import { describePoolingSettings, readPoolingSettings } from "./pooling-settings.js";
import { readSettings } from "./settings.js";
import { TASKS } from "./tasks.js";
import { Reply, question } from "./turns.js";

export const NO_MEDIA = "Images and videos go only to a vision model, in chat mode.";
const STREAM = { stream: true, stream_options: { include_usage: true } };

// An input is what the user sends in one turn: {text, attachments}, or {results} with a message for each tool call.
function inputMessages({ text, attachments, results }) {
  if (results) return results;
  if (!attachments.length) return [{ role: "user", content: text }];
  const media = attachments.map(({ kind, url }) =>
    url ? { type: `${kind}_url`, [`${kind}_url`]: { url } } : { type: "text", text: `[${kind} no longer available]` },
  );
  return [{ role: "user", content: [...media, ...(text ? [{ type: "text", text }] : [])] }];
}

function assistantMessage({ text, reasoning, calls }) {
  const message = { role: "assistant", content: text };
  if (reasoning) message.reasoning_content = reasoning;
  if (calls.length) message.tool_calls = calls;
  return message;
}

function handlerBody(text) {
  try {
    return text.trim().startsWith("{") ? JSON.parse(text) : { inputs: text };
  } catch (error) {
    throw new Error(`The message begins with {, but is not valid JSON: ${error.message}`);
  }
}

// The turns with one model in one mode: "chat", "completion", "handler" or one of TASKS. Only a chat has a history.
export class Conversation {
  root = element("div");
  model; // its card in /v1/models, which is set whenever the conversation is shown
  #turns = []; // {input, reply}
  #problem = element("p", { className: "problem", role: "alert" });
  #controller = null;
  #onChange;

  // The second argument has the form that toJSON returns.
  constructor(onChange, { mode, tools = "", candidates = "", promptName = "", turns = [] }) {
    this.#onChange = onChange;
    this.mode = mode;
    this.tools = tools; // the text of the Tools field
    this.task = TASKS[mode]; // only an embedding model or a classifier has one
    this.candidates = candidates; // the text of the composer's second field
    this.promptName = promptName; // which of the checkpoint's prompts is chosen, if any
    for (const { input, reply } of turns) {
      this.#add(input, Reply.restore(reply));
      this.#offerResults();
    }
  }

  toJSON() {
    const { mode, tools, candidates, promptName } = this;
    return { mode, tools, candidates, promptName, turns: this.#turns };
  }

  get isEmpty() {
    return this.#turns.length === 0;
  }

  get running() {
    return this.#controller !== null;
  }

  get takesMedia() {
    return this.mode === "chat" && this.model.capabilities.images;
  }

  stop() {
    this.#controller?.abort();
  }

  // The request that sends `input` after the turns `earlier`, with the settings as they are now.
  request(input, earlier = this.#turns) {
    const { id } = this.model;
    if (input.attachments?.length && !this.takesMedia) throw new Error(NO_MEDIA);
    if (this.mode === "handler") return { path: `models/${id}`, body: handlerBody(input.text) };
    if (this.task) return this.#taskRequest(input);
    const { options, system } = readSettings(this);
    if (this.mode === "completion") {
      return { path: "v1/completions", body: { model: id, prompt: input.text, ...options, ...STREAM } };
    }
    // A failed turn would make every later request fail, and an empty answer teaches the model to say nothing.
    const history = earlier
      .filter(({ reply }) => reply.answered)
      .flatMap((turn) => [...inputMessages(turn.input), assistantMessage(turn.reply)]);
    const messages = [...(system ? [{ role: "system", content: system }] : []), ...history, ...inputMessages(input)];
    return { path: "v1/chat/completions", body: { model: id, messages, ...options, ...STREAM } };
  }

  // An example brings candidates of its own.
  #taskRequest({ text, candidates = this.candidates }) {
    const list = this.task.candidates && splitCandidates(candidates, this.task.candidates);
    return this.task.request(this.model.id, text, readPoolingSettings(this), list);
  }

  lastRequest() {
    return this.request(this.#turns.at(-1).input, this.#turns.slice(0, -1));
  }

  // Throws if the request cannot be made. Otherwise resolves, once the reply ends, to whether it was answered.
  send(input) {
    const request = this.request(input);
    const continues = this.mode === "completion" && this.model.family !== "seq2seq";
    const reply = new Reply(this.model.id, continues ? input.text : "");
    reply.showWait(this.model);
    this.#add(input, reply);
    return this.#receive(request, reply);
  }

  #lastAnswer() {
    return this.#turns.findLast(({ reply }) => reply.answered)?.reply;
  }

  #add(input, reply) {
    this.#problem.remove();
    this.#lastAnswer()?.closeResults(input.results);
    if (!input.results && !reply.lead) this.root.append(question(input));
    this.root.append(reply.root);
    this.#turns.push({ input, reply });
  }

  async #receive(request, reply) {
    const { signal } = (this.#controller = new AbortController());
    this.#onChange();
    try {
      if (this.mode === "handler") reply.showJson(await postJson(request, signal));
      else if (this.task) reply.showResult(await this.#taskResult(request, signal));
      else for await (const event of postForEvents(request, signal)) reply.addEvent(event);
      reply.finish();
    } catch (error) {
      if (signal.aborted) reply.finish("stopped");
      else reply.fail(error.message);
    }
    this.#offerResults();
    this.#controller = null;
    this.#onChange(reply.announcement);
    return reply.answered;
  }

  async #taskResult(request, signal) {
    const settings = describePoolingSettings(readPoolingSettings(this)); // now, since they may change during the wait
    return { ...this.task.read(await postJson(request, signal), request.body), settings };
  }

  // If the last answer called tools, their results can be sent. That holds again after a turn that got no answer.
  #offerResults() {
    this.#lastAnswer()?.askForResults((results) => {
      try {
        this.send({ results });
      } catch (error) {
        this.root.append(this.#problem);
        showProblem(this.#problem, error.message);
      }
    });
  }
}
