// What an empty conversation shows.
import { byId, element, setText } from "./dom.js";
import { cannotAnswer, whyFailed } from "./models.js";

const WEATHER = {
  name: "get_weather",
  description: "Get the current weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};
const TOOL_SUGGESTION = {
  prompt: "What is the weather in Lisbon?",
  tools: JSON.stringify([{ type: "function", function: WEATHER }], null, 1),
};

const WELCOMES = {
  chat: {
    title: "Start a conversation",
    text: "The reply streams in as it is written.",
    suggestions: [
      { prompt: "Why is the sky blue? Answer in two sentences." },
      { prompt: "Write a Python function that reverses a string." },
    ],
  },
  vision: {
    title: "Show it something",
    text: "Drop or paste an image or a video anywhere on this page, and ask about it.",
    suggestions: [{ prompt: "Describe what you see." }, { prompt: "Read out the text in this picture." }],
  },
  completion: {
    title: "Begin a text",
    text: "The model continues it exactly as you wrote it, with no chat template.",
    suggestions: [{ prompt: "The three primary colours are" }, { prompt: "def fibonacci(n):" }],
  },
  seq2seq: {
    title: "Give it a task",
    text: "Each prompt is answered on its own.",
    suggestions: [{ prompt: "Translate to German: How old are you?" }, { prompt: "Is a tomato a fruit?" }],
  },
  handler: {
    title: "Call the handler",
    text: "A JSON object is sent as it is, and other text as its inputs.",
    suggestions: [{ prompt: '{"inputs": "Hello"}' }],
  },
  embed: {
    title: "Embed a text",
    text: "The model turns it into a vector. Texts that mean the same get vectors that lie close together.",
    suggestions: [{ prompt: "Bees find their way home by the sun." }],
  },
  compare: {
    title: "Compare texts",
    text: "Write one text, and others below it. They are sorted by the cosine similarity of their vectors to its own.",
    suggestions: [
      {
        prompt: "A man is playing the guitar.",
        candidates: "The stock market fell today.\nSomeone strums an instrument.\nA woman is slicing onions.",
      },
    ],
  },
  classify: {
    title: "Classify a text",
    text: "The model gives a score to each of the labels that it was trained on.",
    suggestions: [{ prompt: "A wonderful, moving film." }, { prompt: "I want those two hours of my life back." }],
  },
  rerank: {
    title: "Rank documents",
    text: "Write a query, and documents below it. A higher score is more relevant. Some models give logits, which can be negative.",
    suggestions: [
      {
        prompt: "How do bees navigate?",
        candidates: "Honey keeps for years.\nBees navigate by the sun and by landmarks.\nSailors once navigated by the stars.",
      },
    ],
  },
  zero_shot: {
    title: "Classify with your own labels",
    text: "Write a text, and labels below it. The model scores how well each label fits, without training on them.",
    suggestions: [{ prompt: "The striker scored twice in the final.", candidates: "politics, sports, cooking" }],
  },
};

function welcomeFor({ model, mode, takesMedia }) {
  if (model.state === "failed") {
    const state = cannotAnswer(model) ? "" : "A message makes the server try it again.";
    return { title: "This model cannot answer", text: whyFailed(model), state, failed: true };
  }
  const kind = mode === "completion" && model.family === "seq2seq" ? "seq2seq" : mode;
  const { title, text, suggestions } = WELCOMES[takesMedia ? "vision" : kind];
  const state = {
    asleep: "The model is asleep. Your first message wakes it, and takes longer.",
    loading: `The model is loading${model.reason ? ` (${model.reason})` : ""}. A message waits for it.`,
  }[model.state];
  const withTool = mode === "chat" && model.capabilities.tools ? [TOOL_SUGGESTION] : [];
  return { title, text, state, suggestions: [...suggestions, ...withTool] };
}

export function showWelcome(conversation, onSuggestion) {
  byId("welcome").hidden = !conversation.isEmpty;
  show(welcomeFor(conversation), onSuggestion);
}

// The input that the curl dialog sends when nothing has been written. A list that the user has written is kept.
export function exampleFor({ mode, task, candidates }) {
  if (!task) return { text: "Hello", attachments: [] };
  const [example] = WELCOMES[mode].suggestions;
  return { text: example.prompt, candidates: candidates.trim() || example.candidates };
}

// For a page that has not got the list of models.
export function showNoModel(problem, needsKey) {
  byId("welcome").hidden = !problem;
  if (needsKey) show({ title: "Enter the API key", text: "The models appear once the server has accepted it." });
  else show({ title: "No models to show", text: `${problem} This page keeps trying.` });
}

let listed = "";

function show({ title, text, state = "", failed = false, suggestions = [] }, onSuggestion) {
  setText(byId("welcome-title"), title);
  setText(byId("welcome-text"), text);
  setText(byId("welcome-state"), state);
  byId("welcome-text").classList.toggle("problem", failed);
  // Equal buttons are left alone, so that the keyboard's focus survives a poll.
  if (listed === JSON.stringify(suggestions)) return;
  listed = JSON.stringify(suggestions);
  const buttons = suggestions.map((suggestion) => {
    const button = element("button", { type: "button", onclick: () => onSuggestion(suggestion) }, suggestion.prompt);
    if (suggestion.tools) button.append(element("span", { className: "tag" }, "with a tool"));
    return button;
  });
  byId("suggestions").replaceChildren(...buttons);
}
