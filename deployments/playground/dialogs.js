// What a modal <dialog> does not do by itself in every browser.

const CONTROLS = ":is(button, input, select, textarea, [tabindex]):not(:disabled)";

export const dialogIsOpen = () => document.querySelector("dialog[open]") !== null;

// The press must begin on the backdrop, or selecting text with a drag that ends there would close the dialog.
function closeOnBackdrop(dialog) {
  let pressedOutside = false;
  dialog.addEventListener("pointerdown", ({ target, clientX: x, clientY: y }) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    pressedOutside = target === dialog && (x < left || x > right || y < top || y > bottom);
  });
  dialog.addEventListener("click", ({ target, detail }) => {
    // The second click of a double-click on the button that opened the dialog lands here too.
    if (pressedOutside && target === dialog && detail < 2) dialog.close();
  });
}

// Tab would otherwise go from the last control to the browser's own toolbar.
function wrapTab(dialog) {
  dialog.addEventListener("keydown", (event) => {
    if (event.key !== "Tab") return;
    const controls = [...dialog.querySelectorAll(CONTROLS)].filter((control) => control.offsetParent);
    if (event.shiftKey) controls.reverse();
    if (document.activeElement !== controls.at(-1)) return;
    event.preventDefault();
    controls[0].focus();
  });
}

for (const dialog of document.querySelectorAll("dialog")) {
  closeOnBackdrop(dialog);
  wrapTab(dialog);
}
