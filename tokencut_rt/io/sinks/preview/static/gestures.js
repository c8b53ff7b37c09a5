// Classifies pointer input on an element as a click, a drag, or neither.

const MAX_CLICK_DISTANCE = 20;  // CSS pixels; a finger slides about 10 during a tap
const MIDDLE_BUTTON = 1;

/**
 * Positions are fractions of the element's size. A finger drags only if `allowsTouchDrag()`, and
 * otherwise scrolls the page. `onStart` may return false to ignore the gesture.
 */
export function addGestureListeners(element, {allowsTouchDrag, onStart, onClick, onDrag, onDrop, onEnd}) {
  let start = null, isDrag = false;

  function getPosition(event) {
    const {left, top, width, height} = element.getBoundingClientRect();
    const position = [(event.clientX - left) / width, (event.clientY - top) / height];
    return position.map(value => Math.min(Math.max(value, 0), 1));
  }

  function getBox(event) {
    const [x0, y0] = start.position, [x1, y1] = getPosition(event);
    return [Math.min(x0, x1), Math.min(y0, y1), Math.max(x0, x1), Math.max(y0, y1)];
  }

  function endGesture() {
    if (!start) return;
    start = null;
    onEnd();
  }

  element.onpointerdown = event => {
    if (!event.isPrimary) return endGesture();  // a pinch
    if (event.button === MIDDLE_BUTTON || onStart() === false) return;
    [start, isDrag] = [{event, position: getPosition(event)}, false];
    element.setPointerCapture(event.pointerId);
  };
  element.onpointermove = event => {
    if (event.pointerId !== start?.event.pointerId) return;
    const distance = Math.hypot(event.clientX - start.event.clientX, event.clientY - start.event.clientY);
    isDrag ||= distance > MAX_CLICK_DISTANCE;
    if (isDrag && event.pointerType !== "mouse" && !allowsTouchDrag()) endGesture();
    else if (isDrag) onDrag(getBox(event));
  };
  element.onpointerup = event => {
    if (event.pointerId !== start?.event.pointerId) return;
    if (isDrag) onDrop(getBox(event));
    else onClick(start.position, start.event);
    endGesture();
  };
  element.oncontextmenu = event => event.preventDefault();  // a right click is a click too
  element.onpointercancel = endGesture;
  addEventListener("keydown", event => event.key === "Escape" && endGesture());
}
