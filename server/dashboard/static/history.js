// Derives the charts' points from successive scrapes of one server.

import { MAX_GAP_SECONDS, MAX_SPAN_SECONDS } from "./chart.js";

const RATE_WINDOW_SECONDS = 3;
const LATENCY_WINDOW_SECONDS = 60;
export const LATENCY_METRICS = { ttft: "time_to_first_token_seconds", itl: "inter_token_latency_seconds" };

export class History {
  snapshots = []; // those of the last LATENCY_WINDOW_SECONDS
  points = []; // those of the last MAX_SPAN_SECONDS
  /** The latest burst's largest load: `numTokens`, `bytesByStrategy`, and `numFinished`, which is 0 if it was running. */
  peak = null;
  #freshSnapshots = []; // the newest that is RATE_WINDOW_SECONDS old, and all later ones

  /**
   * The engine updates its counters between steps. `isFresh` is false if it has been in one step since the previous
   * scrape: the counters of `snapshot` are then older than its time, and a rate that ended there would be wrong.
   */
  record(snapshot, isFresh) {
    const previous = this.snapshots.at(-1);
    const isContinuous = previous && snapshot.time - previous.time <= MAX_GAP_SECONDS;
    if (!isContinuous) this.#freshSnapshots = [];
    this.snapshots = [...this.snapshots.filter(({ time }) => snapshot.time - time <= LATENCY_WINDOW_SECONDS), snapshot];
    const finished = previous ? summarizeFinishedRequests(previous, snapshot) : null;
    const bytesByState = snapshot.sumBy("cache_bytes", "state");
    const { outputRate = null, prefillRate = null } = this.points.at(-1) ?? {};
    this.points = this.points.filter(({ time }) => snapshot.time - time <= MAX_SPAN_SECONDS);
    this.points.push({
      time: snapshot.time,
      active: bytesByState.get("active") ?? 0,
      reusable: bytesByState.get("reusable") ?? 0,
      free: snapshot.sum("cache_free_bytes"),
      formula: snapshot.sum("cache_formula_bytes"),
      finished: finished?.meanBytes ?? null,
      running: snapshot.sum("num_requests_running"),
      waiting: snapshot.sum("num_requests_waiting"),
      outputRate,
      prefillRate,
      ttft: null,
      itl: null,
    });
    if (isFresh) this.#updateRates(snapshot);
    this.#updatePeak(previous, snapshot, finished);
  }

  /** Sets the rates and latencies of every point since the previous fresh snapshot. */
  #updateRates(snapshot) {
    const previousTime = this.#freshSnapshots.at(-1)?.time ?? snapshot.time;
    const startIndex = this.#freshSnapshots.findLastIndex(({ time }) => snapshot.time - time >= RATE_WINDOW_SECONDS);
    this.#freshSnapshots = [...this.#freshSnapshots.slice(Math.max(0, startIndex)), snapshot];
    const [start] = this.#freshSnapshots;
    const computeRate = (name) =>
      start === snapshot ? null : snapshot.computeIncrease(start, name) / (snapshot.time - start.time);
    const values = {
      outputRate: computeRate("generation_tokens_total"),
      prefillRate: computeRate("prefill_tokens_total"),
      ttft: snapshot.computeMean(start, LATENCY_METRICS.ttft),
      itl: snapshot.computeMean(start, LATENCY_METRICS.itl),
    };
    for (const point of this.points) {
      if (point.time > previousTime || point.time === snapshot.time) Object.assign(point, values);
    }
  }

  #updatePeak(previous, snapshot, finished) {
    const numTokens = snapshot.sum("cache_tokens");
    const isNewBurst = !previous?.sum("cache_tokens");
    if (numTokens && (isNewBurst || numTokens >= this.peak.numTokens)) {
      this.peak = { numTokens, bytesByStrategy: snapshot.sumBy("cache_projected_bytes", "strategy"), numFinished: 0 };
    } else if (finished && (isNewBurst || finished.numTokens >= this.peak.numTokens)) {
      this.peak = finished;
    }
  }
}

/** Returns the final state of the requests that ended between two snapshots, or null if none did. */
function summarizeFinishedRequests(earlier, later) {
  const numFinished = later.computeIncrease(earlier, "request_cache_bytes_count");
  if (!numFinished) return null;
  return {
    numFinished,
    meanBytes: later.computeMean(earlier, "request_cache_bytes"),
    numTokens: later.computeIncrease(earlier, "finished_cache_tokens_total"),
    bytesByStrategy: later.computeIncreaseBy(earlier, "finished_projected_bytes_total", "strategy"),
  };
}
