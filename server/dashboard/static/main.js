// Polls the server, and passes what it returns to the panels.

import { fetchRoute, getApiKey, setApiKey } from "./api.js";
import { PageMapPoller } from "./arena.js";
import { getElement, setText } from "./dom.js";
import { formatSeconds } from "./format.js";
import { History } from "./history.js";
import { MetricsSnapshot } from "./metrics.js";
import { renderHistory, renderModel } from "./panels.js";
import { configurePrompt } from "./prompt.js";

const POLL_INTERVAL_MILLISECONDS = 500;
const LONG_STEP_SECONDS = 2;

const pageMapPoller = new PageMapPoller();
let model = null; // the entry of /v1/models
let history = new History(); // of the server that returned `model`

function setConnectionState(state, label) {
  document.body.dataset.state = state;
  setText("status", label);
  getElement("key-form").hidden = state !== "locked";
  const stepSeconds = state === "live" ? Math.floor(pageMapPoller.pendingSeconds) : 0;
  const note = `A step has run for ${formatSeconds(stepSeconds)}; the gauges are from its start`;
  setText("step-note", stepSeconds >= LONG_STEP_SECONDS ? note : "");
}

function showKeyForm(isKeyRejected) {
  const wasHidden = getElement("key-form").hidden;
  setConnectionState("locked", "Locked");
  if (isKeyRejected) setText("key-note", "The server rejected that key.");
  getElement("key-note").classList.toggle("error", isKeyRejected);
  if (wasHidden) getElement("key").focus();
}

/** Returns whether the server is another than at the previous call, and if so discards the history. */
async function detectRestart() {
  const response = await fetchRoute("v1/models");
  const [entry] = (await response.json()).data;
  if (model && ["id", "created", "cache_formula"].every((key) => entry[key] === model[key])) return false;
  model = entry;
  history = new History();
  renderModel(model);
  configurePrompt(model);
  return true;
}

async function scrapeMetrics() {
  const response = await fetchRoute("metrics");
  return new MetricsSnapshot(await response.text());
}

async function refreshPage() {
  const apiKey = getApiKey();
  try {
    let isFresh = !pageMapPoller.isPending;
    let snapshot = await scrapeMetrics();
    // The check follows the scrape, so that one server's metrics are never shown under another's name.
    if (await detectRestart()) {
      snapshot = await scrapeMetrics();
      isFresh = true;
    }
    history.record(snapshot, isFresh);
    pageMapPoller.poll();
    setConnectionState("live", "Live");
    renderHistory(history, model);
  } catch (error) {
    pageMapPoller.abort();
    // Polling continues while the page is locked, since the server may restart without a key.
    if (error.status === 401) showKeyForm(Boolean(apiKey));
    else setConnectionState("down", error.status ? "Not ready" : "No connection");
  }
}

getElement("key-form").onsubmit = (event) => {
  event.preventDefault();
  setApiKey(getElement("key").value.trim());
  getElement("key").value = "";
};
getElement("whole-budget").onchange = () => {
  if (history.points.length) renderHistory(history, model);
};

while (true) {
  if (!document.hidden) await refreshPage();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MILLISECONDS));
}
