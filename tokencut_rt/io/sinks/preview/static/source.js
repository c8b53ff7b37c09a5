// The page of one source: its polling loop, and the actions of its controls.

import {FrameClock, ServerError, createClientId, getJson, loadImage, pollRepeatedly, postJson} from "./client.js";
import {addGestureListeners} from "./gestures.js";
import {
  getElement, renderFollowed, renderFrame, renderGallery, renderOutline, renderRegionNote,
  renderSummary, replaceImage, setText,
} from "./rendering.js";

const POLL_MS = 60, RENDER_MS = 250, MIN_REGION_SIDE = 20;  // the last is in CSS pixels
const HINTS = {
  follow: "Click an object to follow it. To correct its mask, Shift-click a missing part or right-click a wrong one.",
  include: "Click a part that the selected object's mask lacks.",
  exclude: "Click a part of a mask that does not belong to its object.",
  select: "Click an object and type its name, to recognise others like it.",
  region: "Drag over the image to set the region in which objects are detected.",
};
const clientId = createClientId(), clock = new FrameClock();

let shown = null;  // the status of the frame on the screen; the server keeps that frame for clicks
let latest = null;  // the newest status, whose region, followed ids and gallery apply even when paused
let selection = null;  // an object's id, and the key of the frame in which it was clicked, if that has its mask
let draggedBox = null;
let isPaused = false, isPointerDown = false, pendingActionCount = 0, hasUnansweredAction = false;

const getTool = () => document.querySelector("[name=tool]:checked").value;
const isFrozen = () => isPaused || isPointerDown || pendingActionCount > 0;
const toPixels = fractions => fractions.map((value, index) => value * (index % 2 ? shown.height : shown.width));
const toFractions = pixels => pixels.map((value, index) => value / (index % 2 ? shown.height : shown.width));

const getSelectedId = () => selection?.id ?? latest.followed.at(-1);
const findObject = (status, id) => status.objects.find(object => object.id === id);

function renderState() {
  if (!shown || !latest) return;
  const selectedId = getSelectedId(), selected = findObject(shown, selectedId), {region, followed} = latest;
  renderSummary(shown, followed, isPaused, clock.isStale);
  setText("hint", HINTS[getTool()]);
  getElement("controls").hidden = false;
  getElement("pause").ariaPressed = isPaused;
  renderFollowed(shown, followed, selectedId);
  renderGallery(latest.gallery, selectedId);
  renderRegionNote(region);
  renderOutline("region", draggedBox ?? (region?.drawn_box ? toFractions(region.drawn_box) : null));
  renderOutline("selection", selected && toFractions(selected.xyxy));
}

async function pollStatus() {
  const query = new URLSearchParams({client: clientId, shown: shown?.key ?? "", selected: selection?.key ?? ""});
  const requestTimeMs = performance.now(), status = await getJson(`status.json?${query}`);
  if (shown && status.source_count !== shown.source_count) location.reload();
  const hasRestarted = shown !== null && status.run_id !== shown.run_id;
  if (hasRestarted) [isPaused, selection] = [false, null];
  if (hasRestarted || hasUnansweredAction) showError("");
  if (status.key !== shown?.key && !isFrozen()) {
    const urls = ["overlay", "attention"].map(name => `${name}.jpg?key=${status.key}`);
    const images = await Promise.all(urls.map(loadImage));
    if (!isFrozen()) renderFrame(shown = status, ...images);
  }
  if (status.region && status.region.key !== latest?.region?.key) {
    replaceImage("excluded", await loadImage("region.png"));
  }
  latest = status;
  clock.recordStatus(status, requestTimeMs);
  renderState();
}

function showError(text, isUnanswered = false) {
  hasUnansweredAction = isUnanswered;
  setText("error", text.charAt(0).toUpperCase() + text.slice(1));
}

/** Post an action about the frame on the screen. Return the response, or null after an error. */
async function sendAction(name, fields = {}) {
  pendingActionCount++;
  try {
    const response = await postJson(name, {key: shown.key, ...fields});
    showError("");
    isPaused = false;
    return response;
  } catch (error) {
    if (error instanceof ServerError) showError(error.message);
    else showError("The program did not respond", true);
    return null;
  } finally {
    pendingActionCount--;
    renderState();
  }
}

function setRegion(box) {
  const [left, top, right, bottom] = box, {clientWidth, clientHeight} = getElement("view");
  if (Math.min((right - left) * clientWidth, (bottom - top) * clientHeight) < MIN_REGION_SIDE) {
    return showError("The region was dropped because it is too narrow: drag diagonally");
  }
  document.querySelector("[value=follow]").checked = true;  // so that a finger scrolls again
  sendAction("region", {box: toPixels(box).map(Math.round)});
}

function getClickAction(event) {
  if (event.button !== 0 || event.altKey || event.ctrlKey) return "exclude";
  return event.shiftKey ? "include" : getTool();
}

async function handleClick(position, event) {
  const action = getClickAction(event), clicked = shown;
  if (action === "region") return showError("A region needs a drag, not a click");
  const response = await sendAction(action, {point: toPixels(position), id: getSelectedId()});
  if (!response) return;
  const hasMask = ["follow", "select"].includes(action) && findObject(clicked, response.id);
  selection = {id: response.id, key: hasMask ? clicked.key : null};
  renderState();
  // On a touch screen, the keyboard would cover the image.
  if (action === "select" || event.pointerType === "mouse") getElement("name").focus({preventScroll: true});
}

async function addExample(event) {
  event.preventDefault();
  const field = getElement("name");
  if (pendingActionCount) return;  // a repeated Enter
  if (await sendAction("name", {key: selection?.key ?? shown.key, id: getSelectedId(), name: field.value})) {
    field.value = "";
    if (selection) selection.key = null;  // a further example shows the object as it is then
  }
}

async function handleListClick({target}) {
  const id = Number(target.value);
  if (target.name === "select") selection = {id, key: null};
  if (target.name === "remove" && await sendAction("remove", {id}) && selection?.id === id) selection = null;
  renderState();
}

addGestureListeners(getElement("view"), {
  allowsTouchDrag: () => getTool() === "region",
  onStart: () => isPointerDown = shown !== null && latest !== null,
  onClick: handleClick,
  onDrag: box => renderOutline("region", draggedBox = box),
  onDrop: setRegion,
  onEnd: () => {
    [isPointerDown, draggedBox] = [false, null];
    renderState();
  },
});
getElement("tools").onchange = renderState;
getElement("pause").onclick = () => {
  isPaused = !isPaused;
  renderState();
};
getElement("followed").onclick = handleListClick;
getElement("naming").onsubmit = addExample;
getElement("clear").onclick = async () => {
  if (await sendAction("clear")) selection = null;
};
for (const name of ["reset-region", "undo"]) getElement(name).onclick = () => sendAction(name);

setInterval(renderState, RENDER_MS);
pollRepeatedly(pollStatus, POLL_MS);
