// Ties the model list, the composer and the conversations together.
import { attach, onFiles } from "./attachments.js";
import { draft, hasDraft, onComposer, setDraft, showComposer } from "./composer.js";
import { Conversation, NO_MEDIA } from "./conversation.js";
import { showCurl } from "./curl.js";
import { byId, counted, setText, showProblem } from "./dom.js";
import { askForKey, keyIsRefused } from "./key.js";
import { ModelList, cannotAnswer, whyFailed } from "./models.js";
import { modeOf, showModes } from "./modes.js";
import { followEnd } from "./scrolling.js";
import { offerSettingsFor } from "./settings.js";
import { keep } from "./storage.js";
import { exampleFor, showNoModel, showWelcome } from "./welcome.js";

const models = new ModelList(render);
const chosenModes = new Map(keep("modes", () => [...chosenModes])); // by model
const saved = keep("conversations", () => [...conversations]) ?? [];
const conversations = new Map(saved.map(([key, state]) => [key, new Conversation(render, state)])); // by mode and model
let shown = null;

function render(announcement) {
  const model = models.selected;
  if (!model) return showNoModel(models.problem, keyIsRefused());
  const mode = modeOf(model, chosenModes.get(model.id));
  const key = `${mode} ${model.id}`;
  if (!conversations.has(key)) conversations.set(key, new Conversation(render, { mode }));
  const previous = shown;
  shown = conversations.get(key);
  shown.model = model;

  showToolbar(shown);
  showModes(shown);
  showComposer(shown);
  offerSettingsFor(shown);
  showWelcome(shown, suggest);
  // In an empty conversation, the welcome gives the reason.
  showProblem(byId("model-problem"), model.state === "failed" && !shown.isEmpty ? whyFailed(model) : "");
  if (shown !== previous) {
    byId("transcript").replaceChildren(shown.root);
    if (previous) showProblem(byId("problem"));
    followEnd();
  }
  if (announcement) setText(byId("announcer"), announcement);
}

function showToolbar({ model }) {
  const { model_id: source, engine, model_device_type: device } = models.info ?? {};
  const context = model.max_model_len && `${counted(model.max_model_len, "token")} of context`;
  setText(byId("model-name"), model.id);
  const width = model.dimensions && counted(model.dimensions, "dimension");
  setText(byId("model-facts"), [source, engine && `${engine} on ${device}`, context, width].filter(Boolean).join(" · "));
}

function suggest({ prompt, tools, candidates }) {
  if (candidates) shown.candidates = candidates;
  if (tools) shown.tools = tools;
  setDraft({ ...draft(), text: prompt });
  render();
  byId("message").focus();
}

// Wraps a user's action that needs the server, so that an error from it is shown above the composer.
const attempt = (action) => async (argument) => {
  showProblem(byId("problem"));
  try {
    if (!shown || keyIsRefused()) await models.refresh(); // the key may have been typed since the last poll
    if (keyIsRefused()) return askForKey();
    if (!shown) throw new Error(models.problem || "The list of models has not arrived yet.");
    await action(argument);
  } catch (error) {
    showProblem(byId("problem"), error.message);
  }
};

async function send() {
  if (shown.running) return;
  if (!hasDraft()) return byId("message").focus();
  if (cannotAnswer(shown.model)) return byId("announcer").replaceChildren(whyFailed(shown.model));
  const [conversation, sent] = [shown, draft()];
  // Fix the mode now. Otherwise the view would switch if a sleeping model turns out to open in another mode.
  chosenModes.set(shown.model.id, shown.mode);
  const answered = shown.send(sent);
  setDraft();
  followEnd();
  if (await answered) return;
  if (shown === conversation && !hasDraft()) setDraft(sent);
  await models.refresh(); // the model may have failed, or the key may have changed
  if (keyIsRefused()) askForKey();
}

function clear() {
  if (shown) {
    shown.stop();
    conversations.delete(`${shown.mode} ${shown.model.id}`);
  }
  setDraft();
  showProblem(byId("problem"));
  render();
  byId("message").focus();
}

function curl() {
  if (hasDraft()) showCurl(shown.request(draft()), "Sends the message that you are writing");
  else if (!shown.isEmpty) showCurl(shown.lastRequest(), "Sends the last message again");
  else {
    const example = exampleFor(shown);
    showCurl(shown.request(example), `Sends “${example.text}” as an example`);
  }
}

onComposer({ send: attempt(send), stop: () => shown?.stop() });
onFiles(
  attempt(async (files) => {
    if (!shown.takesMedia) throw new Error(NO_MEDIA);
    await attach(files, models.info?.limits.body_bytes);
    byId("message").focus();
  }),
);
byId("clear").addEventListener("click", clear);
byId("show-curl").addEventListener("click", attempt(curl));
byId("modes").addEventListener("change", (event) => {
  if (shown) chosenModes.set(shown.model.id, event.target.value);
  render();
});
byId("key").addEventListener("input", () => models.refresh());
// The browser cuts open requests before the page is saved, which would make a reply under way look failed.
addEventListener("beforeunload", () => conversations.forEach((conversation) => conversation.stop()));
models.refresh();
