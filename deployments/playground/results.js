// How the result of an embedding model or a classifier looks. It is {vector}, or {columns, scores} of {label, score}.
import { copyOnClick } from "./clipboard.js";
import { counted, element } from "./dom.js";

const FIRST_NUMBERS = 8;

// A number too small for four decimals keeps two digits, so that the order of a list's tail can still be read.
const rounded = (number) => (number && Math.abs(number) < 0.0001 ? number.toExponential(1) : number.toFixed(4));

const bestFirst = (scores) => [...scores].sort((a, b) => b.score - a.score);

const vectorFacts = (vector) =>
  `${counted(vector.length, "dimension")} · length (L2 norm) ${rounded(Math.hypot(...vector))}`;

export const resultView = (result) => (result.vector ? vectorView(result.vector) : scoresView(result));

// What a screen reader says when the result has come.
export function resultSummary({ vector, scores }) {
  if (vector) return vectorFacts(vector);
  const [{ label, score }] = bestFirst(scores);
  return `Best of ${scores.length}: ${label}, ${rounded(score)}`;
}

function vectorView(vector) {
  const numbers = [...vector.slice(0, FIRST_NUMBERS).map(rounded), ...(vector.length > FIRST_NUMBERS ? ["…"] : [])];
  const first = element("pre", { className: "first" }, `[${numbers.join(", ")}]`);
  const json = `[${vector.join(", ")}]`;
  const copy = element("button", { type: "button", ariaLive: "polite" }, "Copy all");
  copy.onblur = () => (copy.textContent = "Copy all");
  copyOnClick(copy, json, first);
  const all = element("pre", { tabIndex: 0, role: "region", ariaLabel: "The whole vector" }, json);
  return element(
    "section",
    { className: "vector" },
    element("header", {}, element("h4", {}, vectorFacts(vector)), copy),
    first,
    element("details", {}, element("summary", {}, `Show all ${counted(vector.length, "number")}`), all),
  );
}

// The bars share one axis, from 0 to 1. It grows to take in the scores beyond that, such as logits.
// Every bar starts at zero, so a negative score's bar points left.
function scoresView({ columns, scores }) {
  const sorted = bestFirst(scores);
  const [low, high] = [Math.min(0, sorted.at(-1).score), Math.max(1, sorted[0].score)];
  const percent = (distance) => `${(100 * distance) / (high - low)}%`;
  const rows = sorted.map(({ label, score }) => {
    const bar = element("span", { className: score < 0 ? "bar negative" : "bar" });
    Object.assign(bar.style, { left: percent(Math.min(score, 0) - low), width: percent(Math.abs(score)) });
    const name = element("th", { scope: "row" }, element("p", {}, label), element("div", { className: "track" }, bar));
    return element("tr", {}, name, element("td", { title: String(score) }, rounded(score)));
  });
  const head = element("tr", {}, ...columns.map((column) => element("th", { scope: "col" }, column)));
  const table = element("table", { className: "scores" }, element("thead", {}, head), element("tbody", {}, ...rows));
  table.classList.toggle("signed", low < 0);
  table.style.setProperty("--zero", percent(-low));
  return table;
}
