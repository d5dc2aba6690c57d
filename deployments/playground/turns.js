// How a question and a reply look.
import { preview } from "./attachments.js";
import { element } from "./dom.js";
import { resultSummary, resultView } from "./results.js";
import { isFollowing } from "./scrolling.js";

export function question({ text, attachments }) {
  const media = element("div", { className: "media" }, ...attachments.map((attachment) => preview(attachment)));
  return element("article", { className: "question", ariaLabel: "You" }, media, element("p", { className: "text" }, text));
}

const duration = (milliseconds) =>
  milliseconds < 1000 ? `${Math.round(milliseconds)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;

function indented(json) {
  try {
    return JSON.stringify(JSON.parse(json), null, 2);
  } catch {
    return json;
  }
}

export class Reply {
  text = "";
  reasoning = "";
  calls = [];
  #model;
  #json; // a handler's reply, as text
  #result; // that of an embedding model or a classifier
  #error;
  #started = performance.now();
  #first; // when the first token came
  #last;
  #usage;
  #finishReason;
  #reasoning = element("p", { className: "text" });
  #thinking = element("details", { className: "thinking", hidden: true, open: true });
  #text = element("p", { className: "text answer" });
  #calls = element("div");
  #figures = element("footer");
  #results; // the fieldset in which the results of tool calls are typed

  // `lead` is the prompt that a completion continues.
  constructor(model, lead) {
    this.#model = model;
    this.lead = lead;
    this.#thinking.append(element("summary", {}, "Thinking"), this.#reasoning);
    if (lead) this.#text.append(element("span", { className: "lead" }, lead));
    const parts = [element("h3", {}, model), this.#thinking, this.#text, this.#calls, this.#figures];
    this.root = element("article", { className: "reply", ariaBusy: "true" }, ...parts);
  }

  // A reply that is still being written is saved as stopped, since leaving the page ends its request.
  toJSON() {
    const { lead, text, reasoning, calls } = this;
    const figures = this.root.ariaBusy === "true" ? ["stopped"] : [...this.#figures.children].map((f) => f.textContent);
    const [json, result, error] = [this.#json, this.#result, this.#error];
    return { model: this.#model, lead, text, reasoning, calls, json, result, error, figures };
  }

  static restore({ model, lead, text, reasoning, calls, json, result, error, figures }) {
    const reply = new Reply(model, lead);
    reply.#write(text, reasoning, calls);
    if (json !== undefined) reply.showJson(JSON.parse(json));
    if (result) reply.showResult(result);
    if (error === undefined) reply.finish();
    else reply.fail(error);
    reply.#setFigures(figures);
    return reply;
  }

  // Thinking alone is no answer.
  get answered() {
    if (this.#error !== undefined) return false;
    return this.text.trim() !== "" || this.calls.length > 0 || this.#json !== undefined || this.#result !== undefined;
  }

  // What a screen reader says once the reply has ended.
  get announcement() {
    if (this.#result) return resultSummary(this.#result);
    return this.text || this.calls.map((call) => `Tool call: ${call.function.name}.`).join(" ");
  }

  showWait({ id, state }) {
    this.#figures.append({ asleep: `Waking ${id}…`, loading: `Waiting for ${id} to load…` }[state] ?? "");
  }

  addEvent({ choices, usage }) {
    this.#usage = usage ?? this.#usage;
    if (!choices.length) return;
    this.#last = performance.now();
    if (this.#first === undefined) {
      this.#first = this.#last;
      this.#showFigures();
    }
    const [{ delta = {}, text = delta.content, finish_reason }] = choices;
    this.#finishReason = finish_reason ?? this.#finishReason;
    this.#write(text, delta.reasoning_content, delta.tool_calls ?? []);
  }

  #write(text, reasoning, calls) {
    if (reasoning) {
      this.reasoning += reasoning;
      this.#reasoning.append(reasoning);
      this.#thinking.hidden = false;
    }
    if (text) {
      this.#text.append(this.text || this.#text.firstChild ? text : text.trimStart());
      this.text += text;
    }
    for (const { index, ...call } of calls) this.#addCall(call); // a call arrives whole
  }

  showJson(value) {
    this.#json = JSON.stringify(value, null, 2);
    this.#calls.append(element("pre", {}, this.#json));
  }

  showResult(result) {
    this.#calls.append(resultView(result));
    this.#result = result;
  }

  #addCall(call) {
    this.calls.push(call);
    const title = element("h4", {}, element("span", { className: "tag" }, "Tool call"), call.function.name);
    const body = element("pre", {}, indented(call.function.arguments));
    this.#calls.append(element("section", { className: "call" }, title, body));
  }

  // Shows a field for each tool call, in which the user types the tool's result.
  askForResults(send) {
    if (!this.calls.length) return;
    this.#results ??= this.#addResultsForm(send);
    this.#results.disabled = false;
  }

  // Locks those fields. `results` are the messages that were made from them, if they were sent.
  closeResults(results = []) {
    if (!this.#results) return;
    this.#results.disabled = true;
    results.forEach(({ content }, index) => (this.#results.elements[index].value = content));
  }

  #addResultsForm(send) {
    const inputs = this.calls.map(({ function: { name } }) =>
      element("input", { required: true, ariaLabel: `Result of ${name}`, placeholder: "What the tool returns" }),
    );
    inputs.forEach((input, index) => this.#calls.children[index].append(input));
    const form = element("form", { className: "results" });
    this.#calls.replaceWith(form);
    const submit = element("button", {}, inputs.length > 1 ? "Send results" : "Send result");
    form.append(element("fieldset", {}, this.#calls, submit));
    form.onsubmit = (event) => {
      event.preventDefault();
      send(this.calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: inputs[index].value })));
    };
    return form.firstChild;
  }

  finish(note) {
    this.root.ariaBusy = "false";
    // A reader who has scrolled up may be reading the thinking.
    if ((this.text || this.calls.length) && isFollowing()) this.#thinking.open = false;
    if (!note && this.#finishReason === "length") note = "cut off at max tokens";
    if (!note && !this.answered) note = "the answer was empty";
    if (!note && this.#first === undefined) note = duration(performance.now() - this.#started);
    this.#showFigures(note);
  }

  fail(message) {
    this.#error = message;
    this.finish("failed");
    this.#figures.before(element("p", { className: "problem", role: "alert" }, message));
  }

  #showFigures(note) {
    const figures = [];
    if (this.#first !== undefined) figures.push(`first token in ${duration(this.#first - this.#started)}`);
    if (this.#usage) {
      const { prompt_tokens: read, completion_tokens: written, prompt_tokens_details: details } = this.#usage;
      // The time to the first token is spent on the prompt, so the rate is measured from the first token to the last.
      // For a reply that arrived all at once, it is measured from the start of the request.
      const span = this.#last - this.#first;
      const rate = span > 20 && written > 1 ? (written - 1) / span : written / (this.#last - this.#started);
      figures.push(`${(rate * 1000).toFixed(1)} tokens/s`);
      figures.push(`${read} in${details?.cached_tokens ? ` (${details.cached_tokens} cached)` : ""}`, `${written} out`);
    }
    if (note) figures.push(note);
    if (this.#result) figures.push(...this.#result.settings);
    this.#setFigures(figures);
  }

  #setFigures(figures) {
    this.#figures.replaceChildren(...figures.map((figure) => element("span", {}, figure)));
  }
}
