// Ties the model list, the composer and the conversations together.
import { attach, attached, onFiles, setAttached } from "./attachments.js";
import { Conversation } from "./conversation.js";
import { showCurl } from "./curl.js";
import { byId, counted, setText, showProblem } from "./dom.js";
import { ModelList } from "./models.js";
import { offerSettingsFor, setTools } from "./settings.js";
import { showWelcome } from "./welcome.js";

const message = byId("message");
const scroller = byId("scroller");
const models = new ModelList(render);
const chosenModes = new Map(); // by model
const conversations = new Map(); // by mode and model
let shown = null;
let following = true; // whether the view scrolls to the end as a reply grows

function modeOf({ id, family, has_chat_template: hasTemplate }) {
  if (family === "handler") return "handler";
  return chosenModes.get(id) ?? ((hasTemplate ?? family !== "seq2seq") ? "chat" : "completion");
}

function render(announcement) {
  const model = models.selected;
  if (!model) return;
  const mode = modeOf(model);
  const key = `${mode} ${model.id}`;
  if (!conversations.has(key)) conversations.set(key, new Conversation(model, mode, render));
  const conversation = conversations.get(key);
  conversation.model = model;
  if (conversation !== shown) show(conversation);

  const { model_id: source, engine, model_device_type: device } = models.info ?? {};
  const context = model.max_model_len && `${counted(model.max_model_len, "token")} of context`;
  setText(byId("model-name"), model.id);
  setText(byId("model-facts"), [source, engine && `${engine} on ${device}`, context].filter(Boolean).join(" · "));
  byId("welcome").hidden = shown.root.hasChildNodes();
  const focused = document.activeElement;
  byId("stop").hidden = !shown.running;
  Object.assign(byId("send"), { hidden: shown.running, disabled: false });
  if (focused.hidden || focused.matches(":disabled")) message.focus();
  if (announcement) setText(byId("announcer"), announcement);
}

function show(conversation) {
  shown = conversation;
  const { mode, model } = conversation;
  following = true;
  byId("transcript").replaceChildren(conversation.root);
  byId("modes").hidden = mode === "handler";
  for (const radio of byId("modes").elements) radio.checked = radio.value === mode;
  byId("attach").hidden = mode !== "chat" || model.family !== "vision";
  message.placeholder = mode === "chat" ? `Message ${model.id}` : `A prompt for ${model.id}`;
  showProblem(byId("problem"));
  offerSettingsFor(mode);
  showWelcome(conversation, ({ prompt, tools }) => {
    if (tools) setTools(tools);
    message.value = prompt;
    message.focus();
  });
}

// Wraps a user's action so that an error from it is shown above the composer.
const attempt = (action) => async (argument) => {
  showProblem(byId("problem"));
  try {
    if (!shown) throw new Error("There is no model to talk to yet.");
    await action(argument);
  } catch (error) {
    showProblem(byId("problem"), error.message);
  }
};

const hasDraft = () => message.value.trim() !== "" || attached().length > 0;

const send = attempt(async () => {
  if (shown.running || !hasDraft()) return;
  const [conversation, text, attachments] = [shown, message.value, attached()];
  // Fix the mode now. Otherwise the view would switch if a sleeping model turns out to have no chat template.
  chosenModes.set(shown.model.id, shown.mode);
  const answered = shown.send(text, attachments);
  following = true;
  message.value = "";
  setAttached([]);
  if (!(await answered) && shown === conversation && !hasDraft()) {
    message.value = text;
    setAttached(attachments);
  }
});

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
message.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
byId("stop").addEventListener("click", () => shown.stop());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !byId("curl").open) shown?.stop();
});
byId("modes").addEventListener("change", (event) => {
  chosenModes.set(models.selected?.id, event.target.value);
  render();
});
byId("clear").onclick = attempt(() => {
  shown.stop();
  conversations.delete(`${shown.mode} ${shown.model.id}`);
  render();
  message.focus();
});
byId("show-curl").onclick = attempt(() => {
  showCurl((!hasDraft() && shown.lastRequest) || shown.request(hasDraft() ? message.value : "Hello", attached()));
});
onFiles(
  attempt(async (files) => {
    if (byId("attach").hidden) throw new Error("Images and videos go only to a vision model, in chat mode.");
    await attach(files, models.info?.limits.body_bytes);
    message.focus();
  }),
);

let scrolledTo = 0;
scroller.addEventListener("scroll", () => {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  following = atEnd || (following && scroller.scrollTop >= scrolledTo);
  scrolledTo = scroller.scrollTop;
});
new ResizeObserver(() => following && scroller.scrollTo(0, scroller.scrollHeight)).observe(byId("transcript"));

byId("key").value = sessionStorage.getItem("key") ?? "";
byId("key").addEventListener("input", (event) => {
  sessionStorage.setItem("key", event.target.value);
  models.refresh();
});
models.refresh();
