// A time-series chart. Areas are stacked and lines and dots are not. The legend shows the values under the pointer.

import { createElement, createSvgElement } from "./dom.js";

export const MAX_SPAN_SECONDS = 120;
const MIN_SPAN_SECONDS = 30;
export const MAX_GAP_SECONDS = 5; // points further apart than this are not connected
const MARGIN = { left: 62, right: 4, top: 8, bottom: 20 };

/** Returns round values from zero to at least `maxValue`, in at most four steps. */
function computeTicks(maxValue, base) {
  const unit = base ** Math.floor(Math.log(maxValue / 4) / Math.log(base));
  const step = [1, 2, 5, 10].map((factor) => factor * unit).find((candidate) => 4 * candidate >= maxValue);
  return Array.from({ length: Math.ceil(maxValue / step) + 1 }, (_, index) => index * step);
}

/** Splits `points` into segments wherever the value of `key` is missing. */
function splitSegments(points, key) {
  const segments = [];
  points.forEach((point, index) => {
    if (point[key] === null) return;
    const previous = points[index - 1];
    if (!previous || previous[key] === null || point.time - previous.time > MAX_GAP_SECONDS) segments.push([]);
    segments.at(-1).push(point);
  });
  return segments;
}

export class Chart {
  #points = [];
  #maxValue;
  #pointerX = null;

  /**
   * Each of `series` has a `key` into the points, a `label`, a `color` class and a `kind`: area, line or dot.
   * The y axis covers at least `minRange`, and its ticks are multiples of a power of `tickBase`.
   */
  constructor(container, { series, formatValue, minRange, tickBase = 10 }) {
    Object.assign(this, { series, formatValue, minRange, tickBase });
    const description = `${series.map(({ label }) => label).join(", ")} over time`;
    this.legend = createElement("ul", "legend");
    this.svg = createSvgElement("svg", { role: "img", "aria-label": description });
    container.append(this.legend, this.svg);
    this.svg.onpointermove = (event) => this.#setPointer(event.clientX - this.svg.getBoundingClientRect().left);
    this.svg.onpointerleave = () => this.#setPointer(null);
    new ResizeObserver(() => requestAnimationFrame(() => this.#draw())).observe(this.svg);
  }

  /** `maxValue` is the highest value that the y axis must cover. It defaults to the highest in `points`. */
  update(points, maxValue) {
    this.#points = points;
    this.#maxValue = maxValue ?? Math.max(...points.flatMap((point) => this.series.map(({ key }) => point[key] ?? 0)));
    this.#draw();
  }

  #setPointer(x) {
    this.#pointerX = x;
    this.#draw();
  }

  #draw() {
    if (!this.#points.length) return;
    const layout = this.#computeLayout();
    const elements = [...this.#createAxes(layout), ...this.#createPaths(layout)];
    let selected = this.#points.at(-1);
    if (this.#pointerX !== null) {
      selected = this.#points.find((point) => layout.toX(point.time) >= this.#pointerX) ?? selected;
      const x = layout.toX(selected.time);
      elements.push(createSvgElement("line", { class: "cursor", x1: x, x2: x, y1: MARGIN.top, y2: layout.bottom }));
    }
    this.svg.replaceChildren(...elements);
    const legendItems = this.series.map(({ key, label, color, kind }) => {
      // Dots are sparse, so their legend shows the latest one up to the selected point.
      const isCandidate = (point) => point.time <= selected.time && point[key] !== null;
      const point = kind === "dot" ? this.#points.findLast(isCandidate) : selected;
      const value = point && point[key] !== null ? this.formatValue(point[key]) : "–";
      return createElement("li", `${kind} ${color}`, label, createElement("b", "", value));
    });
    this.legend.replaceChildren(...legendItems);
  }

  #computeLayout() {
    const { width, height } = this.svg.getBoundingClientRect();
    const right = width - MARGIN.right;
    const bottom = height - MARGIN.bottom;
    const now = this.#points.at(-1).time;
    const span = Math.max(MIN_SPAN_SECONDS, now - this.#points[0].time);
    const ticks = computeTicks(Math.max(this.minRange, this.#maxValue), this.tickBase);
    const toX = (time) => right - ((now - time) / span) * (right - MARGIN.left);
    const toY = (value) => bottom - Math.min(1, value / ticks.at(-1)) * (bottom - MARGIN.top);
    return { width, height, right, bottom, now, span, ticks, toX, toY };
  }

  #createAxes({ width, height, right, now, span, ticks, toX, toY }) {
    const elements = [];
    for (const tick of ticks) {
      const y = toY(tick);
      const label = tick ? this.formatValue(tick) : "0";
      elements.push(createSvgElement("line", { class: "grid", x1: MARGIN.left, x2: right, y1: y, y2: y }));
      elements.push(createSvgElement("text", { x: MARGIN.left - 8, y: y + 4, "text-anchor": "end" }, label));
    }
    const labelInterval = (span > 60 ? 30 : 10) * (width < 500 ? 2 : 1);
    for (let age = 0; age <= span; age += labelInterval) {
      const attributes = { x: toX(now - age), y: height - 3, "text-anchor": age ? "middle" : "end" };
      elements.push(createSvgElement("text", attributes, age ? `−${age} s` : "now"));
    }
    return elements;
  }

  #createPaths({ toX, toY }) {
    const formatVertices = (segment, getValue) =>
      segment.map((point) => `${toX(point.time).toFixed(1)},${toY(getValue(point)).toFixed(1)}`);
    const stackedKeys = [];
    const getBaseline = (point) => stackedKeys.reduce((total, key) => total + point[key], 0);
    return this.series.map(({ key, color, kind }) => {
      const subpaths = splitSegments(this.#points, key).map((segment) => {
        if (kind === "dot") return `M${formatVertices(segment, (point) => point[key]).join("h0M")}h0`;
        if (kind === "line") return `M${formatVertices(segment, (point) => point[key]).join("L")}h0`;
        const upperEdge = formatVertices(segment, (point) => getBaseline(point) + point[key]);
        const lowerEdge = formatVertices(segment, getBaseline).reverse();
        return `M${[...upperEdge, ...lowerEdge].join("L")}Z`;
      });
      if (kind === "area") stackedKeys.push(key);
      return createSvgElement("path", { class: `${kind} ${color}`, d: subpaths.join("") });
    });
  }
}
