import { copyOnClick } from "./clipboard.js";
import { byId } from "./dom.js";
import { apiKey } from "./key.js";

// The key is named by a variable, so that the command is safe to share.
// The body goes through standard input: it needs no quoting there, and an image would not fit in an argument.
function command({ path, body }) {
  const lines = [
    `curl -N '${new URL(path, document.baseURI).href.replaceAll("'", "%27")}'`,
    "-H 'Content-Type: application/json'",
    ...(apiKey() ? ['-H "Authorization: Bearer $MODELYARD_API_KEY"'] : []),
    "--data-binary @- <<'JSON'",
  ];
  return `${lines.join(" \\\n  ")}\n${JSON.stringify(body, null, 2)}\nJSON\n`;
}

// `purpose` says which message the request holds.
export function showCurl(request, purpose) {
  const text = command(request);
  byId("curl-purpose").textContent = `${purpose}, with the current settings.`;
  byId("curl-key").hidden = !apiKey();
  byId("curl-command").textContent = text.replace(/(;base64,[^"]{24})[^"]+/g, "$1… (Copy takes it whole)");
  byId("copy").textContent = "Copy";
  copyOnClick(byId("copy"), text, byId("curl-command"));
  byId("curl").showModal();
}
