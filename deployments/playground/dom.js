export const byId = (id) => document.getElementById(id);

// Children that are strings become text nodes. Nothing on the page is ever parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Leaves equal text alone, so that polling neither drops a selection nor makes a screen reader repeat itself.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function showProblem(node, message = "") {
  setText(node, message);
  node.hidden = !message;
}

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
