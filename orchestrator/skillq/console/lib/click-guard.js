// Discards a click on a button with the `data-effect` attribute if that button came under a stationary pointer:
// the second half of a double click, or a click that was aimed at what a refresh has since replaced.

const MIN_MOVE_PX = 8;
const DOUBLE_CLICK_MS = 600;

/** Where the user last moved the pointer, and the button that was there at that time. */
let pointerTarget = null;
let lastClickAt = -Infinity;

const findButton = ({ clientX, clientY }) => document.elementFromPoint(clientX, clientY)?.closest("button") ?? null;
const setPointerTarget = ({ clientX, clientY }) =>
  (pointerTarget = { clientX, clientY, button: findButton({ clientX, clientY }) });

function hasTargetChanged({ clientX, clientY }) {
  const isNear =
    pointerTarget && Math.hypot(clientX - pointerTarget.clientX, clientY - pointerTarget.clientY) < MIN_MOVE_PX;
  return isNear && findButton(pointerTarget) !== pointerTarget.button;
}

/** Calls `onDiscard` for a discarded click that was not part of a double click. */
export function guardClicks(onDiscard) {
  function checkClick(event) {
    if (event.detail === 0) return; // The keyboard activates the focused button, wherever it is.
    const isDoubleClick = event.timeStamp - lastClickAt < DOUBLE_CLICK_MS;
    lastClickAt = event.timeStamp;
    const mustDiscard = event.target.closest("[data-effect]") && hasTargetChanged(event);
    if (mustDiscard && (isDoubleClick || event.pointerType !== "touch")) {
      event.preventDefault();
      event.stopPropagation();
      if (isDoubleClick) return;
      onDiscard();
    }
    setPointerTarget(event);
  }
  function ignoreHeldEnter(event) {
    if (event.repeat && event.key === "Enter" && !event.target.matches("textarea")) event.preventDefault();
  }
  addEventListener("click", checkClick, { capture: true });
  addEventListener("keydown", ignoreHeldEnter, { capture: true });
  addEventListener("pointermove", (event) => hasTargetChanged(event) || setPointerTarget(event), { passive: true });
  addEventListener("wheel", () => (pointerTarget = null), { passive: true });
}

/** Resolves when a click can no longer be the second half of a double click that begins now. */
export const waitForDoubleClickTimeout = () => new Promise((resolve) => setTimeout(resolve, DOUBLE_CLICK_MS));
