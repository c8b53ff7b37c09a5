// Requests to the preview server. Each has a timeout, because a suspended server never responds.

export const STALE_MS = 3000;
const REQUEST_TIMEOUT_MS = 5000;

/** An error status from the server. Any other exception means that the server did not respond. */
export class ServerError extends Error {}

/** Return an id under which the server stores the frames that this page needs. */
export const createClientId = () => Math.random().toString(36).slice(2);

async function sendRequest(url, options) {
  const response = await fetch(url, {...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS)});
  if (!response.ok) throw new ServerError(await response.text());
  return response;
}

export async function getJson(url) {
  return (await sendRequest(url)).json();
}

export async function postJson(url, body) {
  const headers = {"Content-Type": "application/json"};
  return (await sendRequest(url, {method: "POST", headers, body: JSON.stringify(body)})).json();
}

/** Return a decoded image, which can be shown at the same instant as the text of its frame. */
export async function loadImage(url) {
  const blob = await (await sendRequest(url)).blob();
  const image = Object.assign(new Image(), {src: URL.createObjectURL(blob), alt: "", draggable: false});
  try {
    await image.decode();
  } finally {
    URL.revokeObjectURL(image.src);
  }
  return image;
}

/** Call `poll` for ever, with `intervalMs` between the end of a call and the next. */
export async function pollRepeatedly(poll, intervalMs) {
  for (;;) {
    if (!document.hidden) await poll().catch(() => {});  // a failure shows as a stale frame
    await new Promise(resolve => setTimeout(resolve, intervalMs));
  }
}

/** The age of a source's newest frame. It grows whether or not any request completes. */
export class FrameClock {
  #frameTimeMs = performance.now();

  recordStatus(status, requestTimeMs) {
    this.#frameTimeMs = requestTimeMs - 1000 * status.idle_seconds;
  }

  get isStale() {
    return performance.now() - this.#frameTimeMs > STALE_MS;
  }
}
