// Fetches the page map of /arena, and draws it as a grid.
// Each square covers consecutive pages, and shows the highest of their states.

import { fetchRoute } from "./api.js";
import { getElement, setText } from "./dom.js";
import { formatBytes, formatCount, formatNumber } from "./format.js";

const STATE_COLORS = ["--free", "--reusable", "--active", "--shared"];
// The pitch is the distance between squares, in pixels. The largest that fits is used.
const MAX_PITCH = 44;
const MIN_PITCH = 8;
const TRUNCATED_MAP_PITCH = 16;

/** The engine answers /arena between steps, so the request has no timeout, and is pending as long as a step runs. */
export class PageMapPoller {
  #abortController = null; // set while a request is pending
  #startTime = 0;

  get isPending() {
    return this.#abortController !== null;
  }

  get pendingSeconds() {
    return this.isPending ? (performance.now() - this.#startTime) / 1000 : 0;
  }

  /** Sends a request unless one is pending. On failure the map stays, and the next scrape reports the cause. */
  async poll() {
    if (this.isPending) return;
    this.#abortController = new AbortController();
    this.#startTime = performance.now();
    const pageMap = await fetchRoute("arena", { signal: this.#abortController.signal })
      .then((response) => response.json())
      .catch(() => null);
    this.#abortController = null;
    if (pageMap) drawPageMap(pageMap);
  }

  abort() {
    this.#abortController?.abort();
  }
}

function drawPageMap({ pages: numPages, page_bytes: pageBytes, pages_per_cell: pagesPerCell, cells }) {
  const canvas = getElement("page-map");
  const { width, height } = canvas.getBoundingClientRect();
  const computeCapacity = (pitch) => Math.max(1, Math.floor(width / pitch) * Math.floor(height / pitch));
  const numCells = Math.ceil(numPages / pagesPerCell);

  // Pages are allocated from the start of the pool, so a large pool's map omits the end, which was never used.
  let numVisibleCells = numCells;
  if (numCells > computeCapacity(MIN_PITCH)) {
    numVisibleCells = Math.max(cells.length, computeCapacity(TRUNCATED_MAP_PITCH));
  }
  let pitch = MAX_PITCH;
  while (pitch > MIN_PITCH && computeCapacity(pitch) < numVisibleCells) pitch--;
  const cellsPerSquare = Math.ceil(numVisibleCells / computeCapacity(pitch));
  const numSquares = Math.min(computeCapacity(pitch), Math.ceil(numCells / cellsPerSquare));

  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const colors = STATE_COLORS.map((name) => getComputedStyle(canvas).getPropertyValue(name));
  const numColumns = Math.max(1, Math.floor(width / pitch));
  const side = pitch - 1 - pitch / 16;
  for (let index = 0; index < numSquares; index++) {
    const x = ((index % numColumns) * width) / numColumns;
    const y = Math.floor(index / numColumns) * pitch;
    context.fillStyle = colors[Math.max(0, ...cells.slice(index * cellsPerSquare, (index + 1) * cellsPerSquare))];
    context.beginPath();
    context.roundRect(x, y, side, side, pitch / 7);
    context.fill();
  }

  const pagesPerSquare = cellsPerSquare * pagesPerCell;
  const numHiddenPages = numPages - numSquares * pagesPerSquare;
  let note = `${formatCount(numPages, "page")} of ${formatBytes(pageBytes)}, ${formatNumber(pagesPerSquare)} per square.`;
  if (numHiddenPages > 0) note += ` The last ${formatNumber(numHiddenPages)} are free, and not shown.`;
  setText("page-map-note", note);
}
