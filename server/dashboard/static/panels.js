// Renders the header, the tiles, the charts and the strategies panel.

import { Chart } from "./chart.js";
import { createBarRow, createElement, getElement, setText } from "./dom.js";
import { formatBytes, formatCount, formatNumber, formatPercent, formatRatio, formatSeconds } from "./format.js";
import { LATENCY_METRICS } from "./history.js";
import { renderPrefixLookups, renderTiers } from "./prefix-cache.js";

const BUILTIN_STRATEGY_LABELS = new Map(
  Object.entries({ mha: "MHA", gqa: "GQA", latent: "Latent", window: "Window", hybrid: "Hybrid", ssm: "SSM" }),
);

const QUANTIZED_KV_DTYPES = ["int8", "k8v4", "int4"];

const formatStrategy = (name) => BUILTIN_STRATEGY_LABELS.get(name) ?? name;
const createArea = (key, label) => ({ key, label, color: key, kind: "area" });
const createLine = (key, label, color) => ({ key, label, color, kind: "line" });

const memoryChart = new Chart(getElement("memory-chart"), {
  series: [
    createArea("active", "Active"),
    createArea("reusable", "Reusable"),
    createArea("free", "Free"),
    createLine("formula", "Formula", "formula"),
    { key: "finished", label: "Finished request", color: "finished", kind: "dot" },
  ],
  formatValue: formatBytes,
  minRange: 1024,
  tickBase: 2,
});
const trafficCharts = [
  new Chart(getElement("queue-chart"), {
    series: [createLine("running", "Running", "active"), createLine("waiting", "Waiting", "formula")],
    formatValue: formatNumber,
    minRange: 4,
  }),
  new Chart(getElement("throughput-chart"), {
    series: [createLine("outputRate", "Output", "active"), createLine("prefillRate", "Prefill", "reusable")],
    formatValue: formatNumber,
    minRange: 4,
  }),
  new Chart(getElement("latency-chart"), {
    series: [createLine("ttft", "TTFT", "shared"), createLine("itl", "ITL", "active")],
    formatValue: formatSeconds,
    minRange: 0.004,
  }),
];

/** Shows `model`, an entry of /v1/models. */
export function renderModel(model) {
  const tags = [formatStrategy(model.strategy)];
  for (const { window, sinks } of model.cache_windows) {
    tags.push(`Window of ${formatCount(window, "token")}${sinks ? ` + ${formatCount(sinks, "sink")}` : ""}`);
  }
  const numFullLayers = model.full_attention_layers.length;
  if (numFullLayers) tags.push(`Full attention in ${formatCount(numFullLayers, "layer")}`);
  for (const dtype of model.kv_dtypes) {
    if (QUANTIZED_KV_DTYPES.includes(dtype)) tags.push(`${dtype} KV`);
  }
  tags.push(`${formatNumber(model.max_model_len)} tokens of context`);
  if (model.random_weights) tags.push("Random weights: the text means nothing");
  setText("model", model.id);
  getElement("tags").replaceChildren(...[...new Set(tags)].map((tag) => createElement("span", "", tag)));
  setText("formula", `Formula for n tokens, in bytes: ${model.cache_formula}`);
  document.title = `${model.id} · stateserve`;
}

/** Shows the latest state of `history`, which must not be empty. */
export function renderHistory(history, model) {
  const snapshot = history.snapshots.at(-1);
  const point = history.points.at(-1);
  renderTiles(snapshot, point, history.snapshots[0]);
  renderMemory(snapshot, history.points);
  renderStrategies(snapshot, history.peak, model.strategy);
  renderTiers(snapshot, point);
  renderPrefixLookups(snapshot);
  for (const chart of trafficCharts) chart.update(history.points);
  renderFooter(snapshot);
}

function renderTile(id, value, note) {
  setText(id, value);
  setText(`${id}-note`, note);
}

function renderTiles(snapshot, point, latencyWindowStart) {
  const budget = snapshot.sum("cache_budget_bytes");
  const usage = point.active / (budget || 1);
  const hitRate = snapshot.sum("prefix_cache_hits_total") / (snapshot.sum("prefix_cache_queries_total") || 1);
  const tokens = formatCount(snapshot.sum("cache_tokens"), "token");
  const preemptions = formatCount(snapshot.sum("num_preemptions_total"), "preemption");
  renderTile("active", formatBytes(point.active), `${formatPercent(usage)} of ${formatBytes(budget)}`);
  renderTile("running", formatNumber(point.running), `${tokens} in context`);
  renderTile("waiting", formatNumber(point.waiting), `${preemptions} so far`);
  renderTile("throughput", formatNumber(point.outputRate ?? 0), `${formatPercent(hitRate)} prefix hits so far`);
  for (const [id, name] of Object.entries(LATENCY_METRICS)) {
    const mean = snapshot.computeMean(latencyWindowStart, name);
    const p90 = snapshot.computeQuantileBound(latencyWindowStart, name, 0.9);
    if (mean === null) renderTile(id, "–", "none in the last minute");
    else renderTile(id, formatSeconds(mean), p90 ? `mean; p90 ≤ ${formatSeconds(p90)}` : "mean");
  }
}

function renderMemory(snapshot, points) {
  const point = points.at(-1);
  const budget = snapshot.sum("cache_budget_bytes");
  const peakBytes = Math.max(
    ...points.map(({ active, reusable, formula, finished }) => Math.max(active + reusable, formula, finished ?? 0)),
  );
  const showsWholeBudget = getElement("whole-budget").checked || !peakBytes;
  memoryChart.update(points, showsWholeBudget ? Math.max(budget, peakBytes) : peakBytes);

  const padding = snapshot.sum("cache_padding_bytes");
  const shared = snapshot.sum("cache_shared_bytes");
  const isExact = point.active === point.formula + padding - shared;
  const left = `Active ${formatBytes(point.active)}`;
  const right = `formula ${formatBytes(point.formula)} + padding ${formatBytes(padding)} − shared ${formatBytes(shared)}`;
  setText("identity", isExact ? `${left} = ${right}, to the byte` : `${left} ≠ ${right}`);
  getElement("identity").classList.toggle("error", !isExact);

  const kinds = [...snapshot.sumBy("cache_bytes", "kind", { state: "active" })].filter(([, bytes]) => bytes > 0);
  const sizes = kinds.map(([kind, bytes]) => `${kind} ${formatBytes(bytes)}`);
  setText("state-kinds", `Active state by kind: ${sizes.join(", ") || "none"}`);
}

function renderStrategies(snapshot, peak, servingStrategy) {
  const numTokens = snapshot.sum("cache_tokens");
  const showsPeak = !numTokens && peak;
  const bytesByStrategy = showsPeak ? peak.bytesByStrategy : snapshot.sumBy("cache_projected_bytes", "strategy");
  const maxBytes = Math.max(1, ...bytesByStrategy.values());
  const servingBytes = bytesByStrategy.get(servingStrategy);
  const rows = [...bytesByStrategy].map(([name, bytes]) => {
    const isServing = name === servingStrategy;
    const ratio = servingBytes ? formatRatio(bytes / servingBytes) : "";
    const note = isServing ? "serving" : ratio;
    return createBarRow(isServing ? "serving" : "", formatStrategy(name), bytes / maxBytes, formatBytes(bytes), note);
  });
  getElement("strategies").replaceChildren(...rows);

  let note = "Send a request to see what its state would cost.";
  if (numTokens) note = `By each formula, for the ${formatCount(numTokens, "token")} in context now.`;
  if (showsPeak) {
    const source = peak.numFinished ? `of the last ${formatCount(peak.numFinished, "finished request")}` : "at the last peak";
    note = `By each formula, for the ${formatCount(peak.numTokens, "token")} ${source}.`;
  }
  setText("strategies-note", note);
}

function renderFooter(snapshot) {
  const weights = formatBytes(snapshot.sum("weights_bytes"));
  const workspace = formatBytes(snapshot.sum("workspace_bytes"));
  setText("footer", `Outside the cache: ${weights} of weights and ${workspace} of workspace.`);
}
