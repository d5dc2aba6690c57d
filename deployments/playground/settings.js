// The settings panel. Tools belong to one conversation, and the other settings are shared by all.
import { byId } from "./dom.js";
import { offerPoolingSettingsFor } from "./pooling-settings.js";
import { keep } from "./storage.js";

const NUMBERS = ["max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed"];
const SHARED = [...NUMBERS, "system", "stop", "thinking"];
const form = byId("settings");
const fields = form.elements;
const dialog = byId("settings-dialog");
let shown = null; // the conversation whose tools are in the field

// A capability is null until the model has loaded. Its field is offered meanwhile, since only a request wakes a model.
function applies(name, { mode, model, task }) {
  if (mode === "handler" || task) return false;
  if (name === "tools" || name === "thinking") return mode === "chat" && model.capabilities[name] !== false;
  return mode === "chat" || name !== "system";
}

// An empty field is left out, so that the model's own default applies.
export function readSettings(conversation) {
  const invalid = form.querySelector("input:invalid");
  if (invalid) throw new Error(`${invalid.labels[0].textContent.trim()}: ${invalid.validationMessage}`);
  const options = {};
  for (const name of NUMBERS) if (fields[name].value) options[name] = fields[name].valueAsNumber;
  const stop = fields.stop.value.split("\n").filter(Boolean);
  if (stop.length) options.stop = stop;
  if (applies("thinking", conversation) && fields.thinking.value) {
    options.chat_template_kwargs = { enable_thinking: fields.thinking.value === "on" };
  }
  if (applies("tools", conversation) && conversation.tools.trim()) options.tools = parseTools(conversation.tools);
  return { options, system: fields.system.value.trim() };
}

function parseTools(text) {
  try {
    return [JSON.parse(text)].flat();
  } catch (error) {
    throw new Error(`The Tools setting is not valid JSON: ${error.message}`);
  }
}

export function offerSettingsFor(conversation) {
  shown = conversation;
  for (const name of [...SHARED, "tools"]) {
    fields[name].disabled = fields[name].closest("label").hidden = !applies(name, conversation);
  }
  if (fields.tools.value !== conversation.tools) fields.tools.value = conversation.tools;
  const { mode, model } = conversation;
  byId("not-known").hidden = mode !== "chat" || model.capabilities.tools !== null;
  byId("no-settings").hidden = mode !== "handler";
  offerPoolingSettingsFor(conversation);
}

function showTemperature() {
  const { valueAsNumber } = fields.temperature;
  form.querySelector("output").value = valueAsNumber ? valueAsNumber.toFixed(2) : "0, greedy";
}

const saved = keep("settings", () => Object.fromEntries(SHARED.map((name) => [name, fields[name].value])));
for (const name of SHARED) fields[name].value = saved?.[name] ?? fields[name].value;
showTemperature();
fields.temperature.addEventListener("input", showTemperature);
fields.tools.addEventListener("input", () => (shown.tools = fields.tools.value));

// On a wide screen the panel is a column of the page. On a narrow one it moves into a dialog while it is open.
byId("show-settings").addEventListener("click", () => {
  dialog.append(form);
  dialog.showModal();
});
byId("hide-settings").addEventListener("click", () => dialog.close());
dialog.addEventListener("close", () => dialog.open || dialog.before(form));
addEventListener("resize", () => byId("show-settings").offsetParent || dialog.close());
