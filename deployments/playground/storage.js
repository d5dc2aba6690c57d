// What the page keeps until its tab closes, so that a reload or a visit to another page loses nothing.

// Two applications under different route prefixes share one sessionStorage.
const ENTRY = `modelyard ${location.pathname}`;
// Browsers allow about five million characters in all, which one photo can fill.
const MEDIA_CHARACTERS = 4_000_000;

const readers = {};
const saved = load();

function load() {
  try {
    return JSON.parse(sessionStorage.getItem(ENTRY)) ?? {};
  } catch {
    return {}; // the browser forbids storage
  }
}

// Returns what was saved under `name`, if anything. When the page is left, what `read` returns is saved in its place.
export function keep(name, read) {
  readers[name] = read;
  return saved[name];
}

// An attachment that does not fit in `room` characters is written with its name, but without its `url`.
function serialize(state, room) {
  return JSON.stringify(state, (key, value) => {
    if (key !== "url" || typeof value !== "string") return value;
    if (value.length > room) return undefined;
    room -= value.length;
    return value;
  });
}

// If the storage is full, attachments are given up first, and then the conversations.
function save() {
  const state = Object.fromEntries(Object.entries(readers).map(([name, read]) => [name, read()]));
  const attempts = [
    () => serialize(state, MEDIA_CHARACTERS),
    () => serialize(state, 0),
    () => serialize({ ...state, conversations: undefined }, 0),
  ];
  for (const attempt of attempts) {
    try {
      sessionStorage.setItem(ENTRY, attempt());
      return;
    } catch {
      continue;
    }
  }
}

// A browser may discard a hidden tab without any further event.
document.addEventListener("visibilitychange", () => document.hidden && save());
addEventListener("pagehide", save);
