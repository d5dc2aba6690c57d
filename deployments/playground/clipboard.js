// navigator.clipboard is missing on plain HTTP beyond localhost, which is how a cluster is often reached.
// Some browsers copy only while something is selected, so the visible node `selected` is selected for that moment.
function copy(text, selected) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  getSelection().selectAllChildren(selected);
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  getSelection().removeAllRanges();
  return copied;
}

// Makes `button` copy `text`, and then say whether that worked.
export function copyOnClick(button, text, selected) {
  button.onclick = () => (button.textContent = copy(text, selected) ? "Copied" : "Not allowed");
}
