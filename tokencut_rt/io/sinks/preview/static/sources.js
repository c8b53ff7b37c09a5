// The page that lists several sources. Each tile links to its source's page.

import {FrameClock, createClientId, getJson, loadImage, pollRepeatedly} from "./client.js";
import {createElement, getElement, renderTags} from "./rendering.js";

const clientId = createClientId();
const POLL_MS = 150, RENDER_MS = 250, COUNT_POLL_MS = 1000;

function addTile(index) {
  const caption = new Text(), clock = new FrameClock();
  let image = new Image(), shown = null;
  const tags = createElement("div", {className: "tags"}), figure = createElement("figure", {}, image, tags);
  const link = createElement("a", {href: `${index}/`}, caption, figure);
  getElement("sources").append(link);

  setInterval(() => {
    const isStale = !shown || clock.isStale;
    const summary = isStale ? "No new frames" : `${shown.fps.toFixed(1)} fps · objects: ${shown.objects.length}`;
    link.classList.toggle("stale", isStale);
    caption.data = [`Source ${index}`, shown?.source, summary].filter(Boolean).join(" · ");
  }, RENDER_MS);

  pollRepeatedly(async () => {
    const requestTimeMs = performance.now(), status = await getJson(`${index}/status.json?client=${clientId}`);
    if (status.key !== shown?.key) {
      const nextImage = await loadImage(`${index}/overlay.jpg?key=${status.key}`);
      image.replaceWith(nextImage);
      figure.style.setProperty("--aspect", status.width / status.height);
      renderTags(tags, status);
      [image, shown] = [nextImage, status];
    }
    clock.recordStatus(status, requestTimeMs);
  }, POLL_MS);
}

pollRepeatedly(async () => {
  const count = (await getJson("sources.json")).source_count, tiles = getElement("sources").children;
  if (tiles.length && tiles.length !== count) location.reload();  // the program was restarted
  while (tiles.length < count) addTile(tiles.length);
}, COUNT_POLL_MS);
