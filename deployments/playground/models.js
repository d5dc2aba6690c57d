import { getJson } from "./api.js";
import { byId, counted, element, setText, showProblem } from "./dom.js";

const POLL_MILLISECONDS = 2000;

// The list of models, kept current. Neither of the routes that it reads wakes a model.
export class ModelList {
  #models = [];
  #cards = new Map();
  #timer;
  #polls = 0;
  #onChange;
  info = null; // the selected model's /info, once it has come

  constructor(onChange) {
    this.#onChange = onChange;
    byId("models").addEventListener("change", () => {
      sessionStorage.setItem("model", this.selected.id);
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
    let problem = "";
    try {
      const { data } = await getJson("v1/models");
      if (poll !== this.#polls) return;
      this.#show(data);
      const info = await getJson(`models/${this.selected.id}/info`);
      if (poll === this.#polls) this.info = info;
    } catch (error) {
      problem = error.message;
    }
    if (poll !== this.#polls) return;
    showProblem(byId("server-problem"), problem);
    byId("models").classList.toggle("stale", Boolean(problem));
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
      (this.#cards.get(sessionStorage.getItem("model")) ?? this.#cards.get(first.id)).radio.checked = true;
    }
    this.#models = models;
    for (const model of models) this.#cards.get(model.id).show(model);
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

  show({ state, family, replicas, reason }) {
    this.root.dataset.state = state;
    setText(this.#state, state);
    setText(this.#facts, `${family} · ${counted(replicas, "replica")}`);
    setText(this.#reason, reason ?? "");
  }
}
