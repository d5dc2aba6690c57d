// What an empty conversation shows.
import { byId, element, setText } from "./dom.js";

const WEATHER = {
  name: "get_weather",
  description: "Get the current weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

const WELCOMES = {
  chat: {
    title: "Start a conversation",
    text: "The reply streams in as it is written.",
    suggestions: [
      { prompt: "Why is the sky blue? Answer in two sentences." },
      { prompt: "Write a Python function that reverses a string." },
      { prompt: "What is the weather in Lisbon?", tools: [{ type: "function", function: WEATHER }] },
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
};

export function showWelcome({ model: { family }, mode }, onSuggestion) {
  const kind = { "chat vision": "vision", "completion seq2seq": "seq2seq" }[`${mode} ${family}`] ?? mode;
  const { title, text, suggestions } = WELCOMES[kind];
  setText(byId("welcome-title"), title);
  setText(byId("welcome-text"), text);
  const buttons = suggestions.map((suggestion) => {
    const button = element("button", { type: "button", onclick: () => onSuggestion(suggestion) }, suggestion.prompt);
    if (suggestion.tools) button.append(element("span", { className: "tag" }, "with a tool"));
    return button;
  });
  byId("suggestions").replaceChildren(...buttons);
}
