import { byId } from "./dom.js";

const NUMBERS = ["max_tokens", "temperature", "top_p", "top_k", "repetition_penalty", "seed"];
const form = byId("settings");
const fields = form.elements;

// An empty field is left out, so that the model's own default applies.
export function readSettings(mode) {
  const invalid = form.querySelector("input:invalid");
  if (invalid) throw new Error(`${invalid.labels[0].textContent.trim()}: ${invalid.validationMessage}`);
  const options = {};
  for (const name of NUMBERS) if (fields[name].value) options[name] = fields[name].valueAsNumber;
  const stop = fields.stop.value.split("\n").filter(Boolean);
  if (stop.length) options.stop = stop;
  if (mode !== "chat") return { options };
  if (fields.thinking.value) options.chat_template_kwargs = { enable_thinking: fields.thinking.value === "on" };
  try {
    if (fields.tools.value.trim()) options.tools = [JSON.parse(fields.tools.value)].flat();
  } catch (error) {
    throw new Error(`Tools: ${error.message}`);
  }
  return { options, system: fields.system.value.trim() };
}

export function offerSettingsFor(mode) {
  for (const field of fields) {
    if (field.name) field.disabled = mode === "handler" || (mode !== "chat" && field.closest("[data-chat]") !== null);
  }
}

export function setTools(tools) {
  fields.tools.value = JSON.stringify(tools, null, 1);
}

function showTemperature() {
  const { valueAsNumber } = fields.temperature;
  form.querySelector("output").value = valueAsNumber ? valueAsNumber.toFixed(2) : "0, greedy";
}

// On a wide screen the panel is always there; on a narrow one it covers the page while it is open.
function setOpen(open) {
  form.classList.toggle("open", open);
  byId("show-settings").ariaExpanded = String(open);
  byId(open ? "hide-settings" : "show-settings").focus();
}

showTemperature();
fields.temperature.addEventListener("input", showTemperature);
byId("show-settings").addEventListener("click", () => setOpen(!form.classList.contains("open")));
byId("hide-settings").addEventListener("click", () => setOpen(false));
form.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && form.classList.contains("open")) {
    event.stopPropagation();
    setOpen(false);
  }
});
