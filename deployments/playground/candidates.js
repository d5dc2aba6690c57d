// The composer's second field: the texts, documents or labels that are scored against the message.
// Its text belongs to one conversation, and stays after sending, so that another message can be tried on the same list.
import { byId, setText } from "./dom.js";

const field = byId("candidates");
let shown = null; // the conversation whose candidates are in the field

export function showCandidates(conversation) {
  shown = conversation;
  const described = conversation.task?.candidates;
  field.closest("label").hidden = !described;
  setText(byId("candidates-label"), described?.label ?? "");
  if (field.value !== conversation.candidates) field.value = conversation.candidates;
}

// The second argument is a task's `candidates`. If the list is empty, the cursor is put where it is to be written.
export function splitCandidates(text, { separator, missing }) {
  const candidates = text.split(separator).map((candidate) => candidate.trim()).filter(Boolean);
  if (candidates.length) return candidates;
  field.focus();
  throw new Error(missing);
}

field.addEventListener("input", () => (shown.candidates = field.value));
