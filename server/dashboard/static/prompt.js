// The prompt form, which streams a completion from /generate.

import { APIError, streamGeneration } from "./api.js";
import { getElement, setText } from "./dom.js";
import { formatBytes, formatCount, formatNumber, formatSeconds } from "./format.js";
import { MISS_REASONS } from "./prefix-cache.js";

const TOKEN_IDS_PATTERN = /^\s*\[\s*\d+(\s*,\s*\d+)*\s*\]\s*$/;
const FINISH_REASONS = {
  stop: "The model ended its output.",
  maxTokens: "Cut off at the Tokens limit.",
  context: "Cut off: the context or the cache budget is full.",
};
const DEFAULT_MAX_TOKENS = Number(getElement("max-tokens").placeholder); // the default of /generate
let abortController = null; // set while a request is in flight
let hasChatTemplate = false;

/** Adapts the form to `model`, an entry of /v1/models. Text that the user typed is kept. */
export function configurePrompt(model) {
  hasChatTemplate = model.has_chat_template;
  getElement("raw-option").hidden = !hasChatTemplate;
  let example = "[3, 4, 5, 6]";
  if (hasChatTemplate) example = "Why does a cache make a program faster?";
  else if (model.has_tokenizer) example = "A cache makes a program faster because";
  getElement("prompt").defaultValue = example;
}

function setNote(text, isError = false) {
  setText("completion-note", text);
  getElement("completion-note").classList.toggle("error", isError);
}

function describeFinishReason({ finish_reason, usage }, request) {
  if (finish_reason !== "length") return FINISH_REASONS.stop;
  const maxTokens = request.max_tokens ?? DEFAULT_MAX_TOKENS;
  return usage.completion_tokens < maxTokens ? FINISH_REASONS.context : FINISH_REASONS.maxTokens;
}

function describeUsage({ usage, timing, cache }) {
  const numTokens = usage.completion_tokens;
  const decodeSeconds = timing.total_seconds - timing.first_token_seconds;
  const speed = numTokens > 1 ? ` at ${formatNumber((numTokens - 1) / decodeSeconds)} tokens/s` : "";
  return (
    `${formatCount(numTokens, "token")}${speed}, TTFT ${formatSeconds(timing.first_token_seconds)}. ` +
    `Cache: ${formatBytes(cache.bytes)}; formula: ${formatBytes(cache.formula_bytes)}.`
  );
}

function describePrefixHit({ usage, cache }) {
  const hit = `Prefix hit: ${formatNumber(usage.cached_tokens)} of ${formatCount(usage.prompt_tokens, "token")}`;
  if (!cache.miss_reason) return `${hit}.`;
  return `${hit}; ${MISS_REASONS.get(cache.miss_reason)?.explanation ?? cache.miss_reason}.`;
}

async function streamCompletion(signal) {
  const text = getElement("prompt").value;
  const output = getElement("completion");
  const tokenIds = TOKEN_IDS_PATTERN.test(text) ? text.match(/\d+/g).map(Number) : null;
  const isChat = hasChatTemplate && !tokenIds && !getElement("raw").checked;
  const request = {
    ...(isChat ? { messages: [{ role: "user", content: text }] } : { prompt: tokenIds ?? text }),
    max_tokens: getElement("max-tokens").valueAsNumber || undefined,
    temperature: getElement("temperature").valueAsNumber,
  };
  let hasText = !tokenIds; // a model with no tokenizer returns only token ids
  let completion = "";
  let isRenderScheduled = false;
  // Each layout takes time in proportion to the text, so one for every event would starve the rest of the page.
  const renderCompletion = () => {
    const isScrolledToEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 30;
    output.textContent = completion;
    if (isScrolledToEnd) output.scrollTop = output.scrollHeight;
    isRenderScheduled = false;
  };
  output.replaceChildren();
  setNote("Generating…");
  try {
    for await (const event of streamGeneration(request, signal)) {
      if (event.text && !hasText) completion = "";
      hasText ||= Boolean(event.text);
      completion += hasText ? (event.text ?? "") : event.token_ids.map((id) => `${id} `).join("");
      if (!isRenderScheduled) requestAnimationFrame(renderCompletion);
      isRenderScheduled = true;
      if (event.usage) setNote(`${describeFinishReason(event, request)} ${describeUsage(event)} ${describePrefixHit(event)}`);
    }
  } finally {
    renderCompletion();
  }
}

function setAbortController(controller) {
  abortController = controller;
  const button = getElement("send");
  button.textContent = controller ? "Stop" : "Generate";
  button.formNoValidate = Boolean(controller);
  button.classList.toggle("primary", !controller);
}

getElement("prompt-form").onsubmit = async (event) => {
  event.preventDefault();
  if (abortController) return abortController.abort();
  setAbortController(new AbortController());
  try {
    await streamCompletion(abortController.signal);
  } catch (error) {
    if (abortController.signal.aborted) setNote("Stopped.");
    else setNote(error instanceof APIError ? error.message : "The connection to the server was lost.", true);
  }
  setAbortController(null);
};

getElement("prompt").onkeydown = (event) => {
  const isSubmitShortcut = event.key === "Enter" && (event.ctrlKey || event.metaKey);
  if (isSubmitShortcut && !abortController) getElement("prompt-form").requestSubmit();
};
