// Draws a status in the page of one source. Text from users is only ever assigned as text.

export const getElement = id => document.getElementById(id);

export function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

export function replaceImage(id, image) {
  getElement(id).replaceWith(Object.assign(image, {id}));
}

/** Assign only a changed text, so that the user's text selection survives. */
export function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;
}

function createTag(object) {
  const name = object.class_name ? [createElement("bdi", {}, object.class_name), " "] : [];
  const tag = createElement("span", {className: "tag"}, `#${object.id} `, ...name, object.confidence.toFixed(2));
  tag.style.background = `rgb(${object.colour})`;
  tag.style.color = `rgb(${object.text_colour})`;
  return tag;
}

export function renderTags(container, status) {
  const tags = status.objects.map(createTag);
  container.replaceChildren(...tags);
  const sizes = tags.map(tag => [tag.offsetWidth, tag.offsetHeight]);
  status.objects.forEach(({xyxy: [left, top]}, index) => {
    const [width, height] = sizes[index];  // keep the tag inside the image
    tags[index].style.left = `min(${100 * left / status.width}%, 100% - ${width + 1}px)`;
    tags[index].style.top = `max(${100 * top / status.height}% - ${height}px, 0px)`;
  });
}

export function renderFrame(status, overlay, attention) {
  getElement("viewport").style.setProperty("--aspect", status.width / status.height);
  getElement("view").dataset.frame = status.frame;
  replaceImage("overlay", overlay);
  replaceImage("attention", attention);
  renderTags(getElement("tags"), status);
  setText("source", status.source ?? "tokencut live");
  getElement("all-sources").hidden = status.source_count === 1;
  getElement("stages").replaceChildren(...Object.entries(status.timings).map(([stage, milliseconds]) =>
    createElement("tr", {}, createElement("th", {}, stage), createElement("td", {}, `${milliseconds.toFixed(2)} ms`))));
}

export function renderSummary(status, followedIds, isPaused, isStale) {
  const rates = [
    `${status.fps.toFixed(1)} fps`, `frame ${status.frame}`, `${status.dropped} dropped`,
    `age ${(1000 * status.age).toFixed(0)} ms`, `objects: ${status.objects.length}`,
  ];
  const following = followedIds.length && `Following #${followedIds.join(", #")}`;
  const fields = isStale ? ["No new frames", following] : [following, ...rates];
  setText("summary", [isPaused && "Paused", ...fields].filter(Boolean).join(" · "));
  document.body.classList.toggle("stale", isStale);
}

/** Move element `id` to `box`, in fractions of the image's size, or hide it for null. */
export function renderOutline(id, box) {
  getElement(id).hidden = !box;
  if (!box) return;
  const [left, top, right, bottom] = box;
  getElement(id).style.inset = [top, 1 - right, 1 - bottom, left].map(value => `${100 * value}%`).join(" ");
}

export function renderRegionNote(region) {
  const sentences = [];
  if (region?.drawn_box) sentences.push(`The drawn region is (${region.drawn_box.join(", ")}).`);
  if (region?.has_roi) {
    sentences.push(region.drawn_box ? "It replaces --roi until you reset it." : "The dark area is outside --roi.");
  }
  if (region?.has_ignore) sentences.push("The striped area is excluded by --ignore.");
  setText("region-note", sentences.join(" "));
  getElement("reset-region").hidden = !region?.drawn_box;
  getElement("excluded").hidden = !region;
}

/** Replace the children of element `id` only if `items` changed, so that a press on one completes. */
function renderList(id, items, createChildren) {
  const element = getElement(id), signature = JSON.stringify(items);
  if (element.dataset.signature === signature) return;
  element.dataset.signature = signature;
  element.replaceChildren(...items.flatMap(createChildren));
}

/** List the followed objects. A button's `value` is its object's id, and its `name` is its action. */
export function renderFollowed(status, followedIds, selectedId) {
  renderList("followed", followedIds, id => [
    createElement("button", {id: `object-${id}`, name: "select", value: id}),
    createElement("button", {name: "remove", value: id, ariaLabel: `Remove #${id}`}, "Remove"),
  ]);
  for (const id of followedIds) {
    const name = status.objects.find(object => object.id === id)?.class_name;
    setText(`object-${id}`, [`#${id}`, name, status.hidden.includes(id) && "is out of view"].filter(Boolean).join(" "));
    getElement(`object-${id}`).ariaPressed = id === selectedId;
  }
}

export function renderGallery(gallery, selectedId) {
  getElement("name-tool").hidden = !gallery;
  getElement("naming").hidden = !gallery || !selectedId;
  getElement("gallery").hidden = !gallery || !(selectedId || gallery.can_undo);
  if (!gallery) return;
  setText("name-label", `Name of #${selectedId}`);
  setText("gallery-message", gallery.message);
  getElement("undo").hidden = !gallery.can_undo;
  renderList("class-names", gallery.class_names, name => createElement("option", {value: name}));
}
