// How a question and a reply look.
import { preview } from "./attachments.js";
import { element } from "./dom.js";

export function question(text, attachments) {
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

  // `lead` is the prompt that a completion continues.
  constructor(model, waiting, lead = "") {
    this.#thinking.append(element("summary", {}, "Thinking"), this.#reasoning);
    if (lead) this.#text.append(element("span", { className: "lead" }, lead));
    this.#figures.append(waiting);
    const parts = [element("h3", {}, model), this.#thinking, this.#text, this.#calls, this.#figures];
    this.root = element("article", { className: "reply", ariaBusy: "true" }, ...parts);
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
    if (delta.reasoning_content) {
      this.reasoning += delta.reasoning_content;
      this.#reasoning.append(delta.reasoning_content);
      this.#thinking.hidden = false;
    }
    if (text) {
      this.#text.append(this.text || this.#text.firstChild ? text : text.trimStart());
      this.text += text;
    }
    for (const { index, ...call } of delta.tool_calls ?? []) this.#addCall(call); // a call arrives whole
  }

  showJson(value) {
    this.#calls.append(element("pre", {}, JSON.stringify(value, null, 2)));
  }

  #addCall(call) {
    this.calls.push(call);
    const title = element("h4", {}, element("span", { className: "tag" }, "Tool call"), call.function.name);
    const body = element("pre", {}, indented(call.function.arguments));
    this.#calls.append(element("section", { className: "call" }, title, body));
  }

  // Shows a field for each tool call, in which the user types the tool's result.
  askForResults(send) {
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
  }

  finish(note) {
    this.root.ariaBusy = "false";
    if (this.text || this.calls.length) this.#thinking.open = false;
    if (this.#first === undefined && !note) note = duration(performance.now() - this.#started);
    this.#showFigures(note ?? (this.#finishReason === "length" ? "cut off at max tokens" : undefined));
  }

  fail(message) {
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
    this.#figures.replaceChildren(...figures.map((figure) => element("span", {}, figure)));
  }
}
