import { getJson } from "./api.js";
import { byId, counted, element, setText, showProblem } from "./dom.js";
import { KeyProblem, markKey } from "./key.js";
import { keep } from "./storage.js";

const POLL_MILLISECONDS = 2000;
const ADAPTER_STATES = { on_demand: "on demand", loading: "loading", loaded: "loaded" };

export const whyFailed = ({ id, reason }) => `${id} failed to load: ${reason ?? "the cause is in the server's log"}`;

// The server tries a failed adapter again with each request, but not a failed model.
export const cannotAnswer = ({ state, adapter }) => state === "failed" && adapter?.state !== "failed";

// The server learns these from a running replica, so it reports null again once a model has gone to sleep.
function withKnownFacts(model, earlier) {
  if (earlier?.family !== model.family || model.has_chat_template !== null) return model;
  const { has_chat_template, dimensions, prompt_names, labels } = earlier;
  const capabilities = { ...earlier.capabilities, images: model.capabilities.images };
  return { ...model, capabilities, has_chat_template, dimensions, prompt_names, labels };
}

// The list of models, kept current. Neither of the routes that it reads wakes a model.
export class ModelList {
  #models = [];
  #cards = new Map();
  #timer;
  #polls = 0;
  #onChange;
  #chosen = keep("model", () => this.#chosen); // its name
  #resizes = new ResizeObserver(() => this.#reveal());
  problem = ""; // why the latest poll failed
  info = null; // the selected model's /info, once it has come

  constructor(onChange) {
    this.#onChange = onChange;
    byId("models").addEventListener("change", () => {
      this.#chosen = this.selected.id;
      this.#reveal();
      this.info = null;
      onChange();
      this.refresh();
    });
    document.addEventListener("visibilitychange", () => this.refresh());
  }

  get selected() {
    return this.#models.find(({ id }) => this.#cards.get(id).radio.checked);
  }

  async refresh() {
    clearTimeout(this.#timer);
    if (document.hidden) return;
    const poll = ++this.#polls; // a later poll makes this one's answers stale
    let failure = null;
    try {
      const { data } = await getJson("v1/models");
      if (poll !== this.#polls) return;
      this.#show(data);
      const info = await getJson(`models/${this.selected.id}/info`);
      if (poll === this.#polls) this.info = info;
    } catch (error) {
      failure = error;
    }
    if (poll !== this.#polls) return;
    this.problem = failure?.message ?? "";
    markKey(failure instanceof KeyProblem);
    showProblem(byId("server-problem"), this.problem);
    byId("models").classList.toggle("stale", Boolean(failure));
    this.#onChange();
    this.#timer = setTimeout(() => this.refresh(), POLL_MILLISECONDS);
  }

  // Cards are updated in place, so that the keyboard's focus survives a poll.
  #show(models) {
    const names = models.map(({ id }) => id);
    if (names.join() !== [...this.#cards.keys()].join()) {
      this.#cards = new Map(names.map((name) => [name, new Card(name)]));
      byId("models").replaceChildren(...[...this.#cards.values()].map(({ root }) => root));
      const first = models.find((model) => model.default) ?? models[0];
      (this.#cards.get(this.#chosen) ?? this.#cards.get(first.id)).radio.checked = true;
      this.#resizes.disconnect();
      for (const node of [byId("models"), ...byId("models").children]) this.#resizes.observe(node);
    }
    this.#models = models.map((model) => withKnownFacts(model, this.#models.find(({ id }) => id === model.id)));
    for (const model of models) this.#cards.get(model.id).show(model);
  }

  // Scrolls the list to the selected card. Not on every poll, which would interrupt someone who looks at the others.
  #reveal() {
    this.#cards.get(this.selected?.id)?.root.scrollIntoView({ block: "nearest", inline: "nearest" });
  }
}

class Card {
  #state = element("span", { className: "state" });
  #facts = element("span", { className: "facts" });
  #reason = element("span", { className: "reason" });

  constructor(name) {
    this.radio = element("input", { type: "radio", name: "model", value: name });
    const title = element("span", { className: "name" }, name);
    this.root = element("label", { className: "model" }, this.radio, title, this.#state, this.#facts, this.#reason);
  }

  show({ state, family, replicas, reason, parent, adapter }) {
    this.root.dataset.state = state;
    this.root.classList.toggle("adapter", Boolean(parent));
    setText(this.#state, state);
    const facts = parent ? [`adapter of ${parent}`, ADAPTER_STATES[adapter.state]] : [family, counted(replicas, "replica")];
    setText(this.#facts, facts.filter(Boolean).join(" · "));
    setText(this.#reason, reason ?? "");
  }
}
