// Keeps the end of a growing reply in view, unless the reader has scrolled up.
import { byId } from "./dom.js";

const NEAR_PIXELS = 24;
const scroller = byId("scroller");
let following = true;
let last = measure();

function measure() {
  const { scrollTop: top, scrollHeight, clientHeight: height } = scroller;
  return { top, end: scrollHeight - height, height };
}

// Runs before we scroll as well as on each scroll event, since that event comes a frame after the reader has moved.
function update() {
  const now = measure();
  // The browser also moves the view up when the text shrinks or the view grows, which is not the reader's doing.
  const movedUp = now.top < last.top && now.top < now.end - 1 && now.height === last.height;
  // In a fast stream the end moves on while the reader scrolls to it, so the end that was last seen counts too.
  const cameBack = now.top > last.top && now.top >= Math.min(now.end, last.end) - NEAR_PIXELS;
  if (movedUp) following = false;
  else if (cameBack || now.top >= now.end - 1) following = true;
  if (following) followEnd();
  else last = now;
  byId("to-end").hidden = following;
}

export const isFollowing = () => following;

export function followEnd() {
  following = true;
  byId("to-end").hidden = true;
  scroller.scrollTop = byId("welcome").hidden ? scroller.scrollHeight : 0;
  last = measure();
}

scroller.addEventListener("scroll", () => byId("welcome").hidden && update());
// If we scroll in the same frame as the wheel does, the wheel's step can be lost, so its direction is enough.
scroller.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && (following = false), { passive: true });
const observer = new ResizeObserver(() => byId("welcome").hidden && update());
observer.observe(byId("transcript"));
observer.observe(scroller);
byId("to-end").addEventListener("click", () => {
  followEnd();
  scroller.focus();
});
