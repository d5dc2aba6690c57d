// The field for the API key.
import { byId } from "./dom.js";
import { keep } from "./storage.js";

const field = byId("key");
field.value = keep("key", () => field.value) ?? "";

// The key is missing, wrong or unusable.
export class KeyProblem extends Error {}

export const apiKey = () => field.value.trim();

export const keyIsRefused = () => field.ariaInvalid === "true";

export function markKey(refused) {
  field.ariaInvalid = String(refused);
  field.placeholder = refused ? "Needed" : "If needed";
}

export function askForKey() {
  field.focus();
  field.select();
}

field.addEventListener("keydown", (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  byId("message").focus();
});
