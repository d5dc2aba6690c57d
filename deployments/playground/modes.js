// Which modes a model is offered, and which of them it opens in.
import { byId } from "./dom.js";

// The modes that a model's card allows, with the one that it opens in first.
function allowedModes({ family, has_chat_template: hasTemplate, labels }) {
  if (family === "handler") return ["handler"];
  if (family === "embedding") return ["embed", "compare"];
  if (family === "classifier") return classifierModes(labels);
  return (hasTemplate ?? family !== "seq2seq") ? ["chat", "completion"] : ["completion", "chat"];
}

// The labels are null until the model has loaded. Every mode is offered meanwhile, since only a request wakes a model.
function classifierModes(labels) {
  if (!labels) return ["classify", "rerank", "zero_shot"];
  if (labels.length === 1) return ["rerank", "classify"];
  return labels.some((label) => /^entail/i.test(label)) ? ["zero_shot", "classify"] : ["classify"];
}

// The user's choice holds even if the labels later rule it out, so that the server's refusal stays in view.
// It is dropped if the name now belongs to a model of another family.
export function modeOf(model, chosen) {
  return allowedModes({ family: model.family }).includes(chosen) ? chosen : allowedModes(model)[0];
}

export function showModes({ model, mode }) {
  const offered = new Set([...allowedModes(model), mode]);
  byId("modes").hidden = offered.size === 1;
  for (const radio of byId("modes").elements) {
    radio.checked = radio.value === mode;
    radio.closest("label").hidden = !offered.has(radio.value);
  }
}
