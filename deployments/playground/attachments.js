import { byId, element } from "./dom.js";

let attachments = []; // {kind, name, url}, for the next message. One that storage.js could not keep has no url.

export const attached = () => attachments;

export function setAttached(next) {
  attachments = next;
  byId("attachments").replaceChildren(...attachments.map(removable));
}

// The server detects a file's format from its bytes, so here we only tell images from videos.
export async function attach(files, maxBytes = Infinity) {
  for (const file of files) {
    const isVideo = file.type.startsWith("video/") || /\.(mkv|flv|m2?ts)$/i.test(file.name);
    if (!isVideo && file.type && !file.type.startsWith("image/")) {
      throw new Error(`${file.name} is neither an image nor a video.`);
    }
    if ((file.size * 4) / 3 > maxBytes) throw new Error(`${file.name} is too large to send (limits.body_bytes).`);
    const url = await dataUri(file);
    setAttached([...attachments, { kind: isVideo ? "video" : "image", name: file.name, url }]);
  }
}

function dataUri(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

export function preview({ kind, name, url }, controls = true) {
  if (!url) return element("span", { className: "file" }, `${name} was too large to keep, so the model no longer sees it`);
  const node =
    kind === "image"
      ? element("img", { src: url, alt: name })
      : element("video", { src: url, ariaLabel: name, muted: true, controls });
  // Browsers show fewer formats than the server reads.
  node.onerror = () => node.replaceWith(element("span", { className: "file" }, name));
  return node;
}

function removable(attachment) {
  const onclick = () => {
    setAttached(attachments.filter((other) => other !== attachment));
    byId("message").focus();
  };
  const remove = element("button", { type: "button", ariaLabel: `Remove ${attachment.name}`, onclick }, "×");
  return element("figure", {}, preview(attachment, false), remove);
}

// Files come from the picker, from the clipboard, or from a drop anywhere on the page.
export function onFiles(receive) {
  const picker = byId("files");
  byId("attach").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    receive([...picker.files]);
    picker.value = "";
  });
  const take = (event, transfer) => {
    document.body.classList.remove("dropping");
    if (!transfer.files.length) return;
    event.preventDefault();
    receive([...transfer.files]);
  };
  document.addEventListener("paste", (event) => {
    // Office programs copy text together with a picture of that text, which should not be attached.
    if (!event.clipboardData.types.includes("text/rtf")) take(event, event.clipboardData);
  });
  document.addEventListener("drop", (event) => take(event, event.dataTransfer));
  document.addEventListener("dragover", (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", !byId("attach").hidden);
  });
  document.addEventListener("dragleave", (event) => {
    if (!event.relatedTarget) document.body.classList.remove("dropping");
  });
}
