// The box in which a message is written, with its Send and Stop buttons.
import { attached, setAttached } from "./attachments.js";
import { showCandidates } from "./candidates.js";
import { dialogIsOpen } from "./dialogs.js";
import { byId, showProblem } from "./dom.js";
import { cannotAnswer } from "./models.js";
import { keep } from "./storage.js";

const DOUBLE_TAP_MILLISECONDS = 400;
const message = byId("message");

export const draft = () => ({ text: message.value, attachments: attached() });

export const hasDraft = () => message.value.trim() !== "" || attached().length > 0;

export function setDraft({ text = "", attachments = [] } = {}) {
  message.value = text;
  setAttached(attachments.filter(({ url }) => url));
  const lost = attachments.filter(({ url }) => !url).map(({ name }) => name);
  if (lost.length) showProblem(byId("problem"), `Too large for this tab to keep, so attach again: ${lost.join(", ")}`);
}

export function showComposer(conversation) {
  const { model, mode, task, running, takesMedia } = conversation;
  const focused = document.activeElement;
  message.placeholder = task?.placeholder ?? (mode === "chat" ? `Message ${model.id}` : `A prompt for ${model.id}`);
  showCandidates(conversation);
  byId("attach").hidden = !takesMedia;
  byId("stop").hidden = !running;
  Object.assign(byId("send"), { hidden: running, disabled: cannotAnswer(model) });
  if (focused.hidden || focused.matches(":disabled")) message.focus();
}

// Send and Stop take each other's place, so the second half of a double-click would undo the first.
// Some touch screens do not count taps in `detail`.
let lastTap = -Infinity;
function isSecondClick({ detail, pointerType, timeStamp }) {
  if (detail > 1) return true;
  if (pointerType !== "touch") return false;
  if (timeStamp - lastTap < DOUBLE_TAP_MILLISECONDS) return true;
  lastTap = timeStamp;
  return false;
}

export function onComposer({ send, stop }) {
  byId("send").addEventListener("click", (event) => isSecondClick(event) || send());
  byId("stop").addEventListener("click", (event) => isSecondClick(event) || stop());
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) send();
  });
  byId("candidates").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey) || event.isComposing) return;
    event.preventDefault();
    if (!event.repeat) send();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !dialogIsOpen()) stop();
  });
}

setDraft(keep("draft", draft));
