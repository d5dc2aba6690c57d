// The settings of embedding models and classifiers. The prompt belongs to one conversation, and the rest are shared.
import { byId, element, setText } from "./dom.js";
import { keep } from "./storage.js";

const SHARED = ["truncate", "multi_label", "hypothesis_template"];
const fields = byId("settings").elements;
let shown = null; // the conversation whose prompt is in the field

// A field left at "Default" is not sent, so that the model's own default applies.
export function readPoolingSettings({ mode, promptName }) {
  const options = {};
  if (fields.truncate.value) options.truncate = fields.truncate.value === "true";
  if (promptName) options.prompt_name = promptName;
  if (mode === "zero_shot") {
    options.multi_label = fields.multi_label.value === "true";
    if (fields.hypothesis_template.value) options.hypothesis_template = fields.hypothesis_template.value;
  }
  return options;
}

// Notes for the foot of a result, which tell apart two results for the same text.
export function describePoolingSettings({ truncate, prompt_name, multi_label, hypothesis_template }) {
  return [
    truncate && "truncation on",
    prompt_name && `prompt: ${prompt_name}`,
    multi_label && "multi-label",
    hypothesis_template && `hypothesis: ${hypothesis_template}`,
  ].filter(Boolean);
}

export function offerPoolingSettingsFor(conversation) {
  shown = conversation;
  const { task, mode, model } = conversation;
  byId("pooling-settings").hidden = !task;
  if (!task) return;
  byId("zero-shot-settings").hidden = mode !== "zero_shot";
  offerPrompts(conversation);
  byId("prompts-both").hidden = mode !== "compare" || fields.prompt_name.closest("label").hidden;
  const unknown = model.family === "classifier" ? "can rerank or do zero-shot classification" : "has prompts";
  setText(byId("not-loaded"), `Whether this model ${unknown} is known once it has loaded.`);
  byId("not-loaded").hidden = model.prompt_names !== null;
}

// The chosen prompt is listed even if the card lacks it, as a sleeping model's does, because it is still sent.
function offerPrompts({ model, promptName }) {
  const select = fields.prompt_name;
  const names = [...new Set(["", ...(model.prompt_names ?? []), promptName])];
  // Equal options are left alone, so that an open menu survives a poll.
  if (names.join() !== [...select.options].map(({ value }) => value).join()) {
    select.replaceChildren(...names.map((name) => element("option", { value: name }, name || "Default")));
  }
  if (select.value !== promptName) select.value = promptName;
  select.closest("label").hidden = names.length === 1;
}

const saved = keep("poolingSettings", () => Object.fromEntries(SHARED.map((name) => [name, fields[name].value])));
for (const name of SHARED) fields[name].value = saved?.[name] ?? fields[name].value;
fields.prompt_name.addEventListener("change", () => (shown.promptName = fields.prompt_name.value));
