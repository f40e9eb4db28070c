// Parses the Prometheus text format. Metric names are used without the prefix `stateserve_`.

const SAMPLE_PATTERN = /^stateserve_(\w+)(\{.*\})? (\S+)$/s;
const LABEL_PATTERN = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

const unescapeLabelValue = (value) => value.replace(/\\(.)/gs, (_, character) => (character === "n" ? "\n" : character));

/** The samples of one scrape of /metrics. */
export class MetricsSnapshot {
  #samplesByName = new Map();

  constructor(text) {
    this.time = performance.now() / 1000;
    for (const line of text.split("\n")) {
      const match = SAMPLE_PATTERN.exec(line);
      if (!match) continue;
      const [, name, labelText = "", value] = match;
      const labels = {};
      for (const [, label, escaped] of labelText.matchAll(LABEL_PATTERN)) labels[label] = unescapeLabelValue(escaped);
      if (!this.#samplesByName.has(name)) this.#samplesByName.set(name, []);
      this.#samplesByName.get(name).push({ labels, value: Number(value) });
    }
  }

  /** Like PromQL's `sum by (label) (name{filter})`. It sums over all other labels, `replica` included. */
  sumBy(name, label, filter = {}) {
    const sums = new Map();
    for (const { labels, value } of this.#samplesByName.get(name) ?? []) {
      if (Object.entries(filter).some(([key, expected]) => labels[key] !== expected)) continue;
      sums.set(labels[label], (sums.get(labels[label]) ?? 0) + value);
    }
    return sums;
  }

  sum(name) {
    return (this.#samplesByName.get(name) ?? []).reduce((total, sample) => total + sample.value, 0);
  }

  /** Returns a counter's increase since the snapshot `earlier`, or zero if a restart has reset it. */
  computeIncrease(earlier, name) {
    return Math.max(0, this.sum(name) - earlier.sum(name));
  }

  /** Like `computeIncrease`, for each value of `label`. */
  computeIncreaseBy(earlier, name, label) {
    const earlierSums = earlier.sumBy(name, label);
    const increases = this.sumBy(name, label);
    for (const [key, sum] of increases) increases.set(key, Math.max(0, sum - (earlierSums.get(key) ?? 0)));
    return increases;
  }

  /** Returns the mean of a histogram's observations since `earlier`, or null if there were none. */
  computeMean(earlier, name) {
    const numObservations = this.computeIncrease(earlier, `${name}_count`);
    return numObservations ? this.computeIncrease(earlier, `${name}_sum`) / numObservations : null;
  }

  /** Returns the upper bound of the bucket with this quantile of the observations since `earlier`, or null. */
  computeQuantileBound(earlier, name, quantile) {
    const rank = quantile * this.computeIncrease(earlier, `${name}_count`);
    if (!rank) return null;
    for (const [bound, count] of this.computeIncreaseBy(earlier, `${name}_bucket`, "le")) {
      if (bound !== "+Inf" && count >= rank) return Number(bound);
    }
    return null;
  }
}
