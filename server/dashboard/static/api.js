// The HTTP client. Paths are relative, so the page also works behind a reverse proxy's path prefix.

const API_KEY_STORAGE_NAME = "stateserve-key";
const REQUEST_TIMEOUT_MILLISECONDS = 5000;

export class APIError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const getApiKey = () => sessionStorage.getItem(API_KEY_STORAGE_NAME);
export const setApiKey = (key) => sessionStorage.setItem(API_KEY_STORAGE_NAME, key);

/** Returns the response, or throws an APIError if its status is not 2xx. */
export async function fetchRoute(path, options = { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MILLISECONDS) }) {
  const headers = { "Content-Type": "application/json" };
  if (getApiKey()) headers.Authorization = `Bearer ${getApiKey()}`;
  const response = await fetch(path, { cache: "no-store", headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new APIError(response.status, body?.error?.message ?? `The server returned HTTP ${response.status}.`);
}

/** Posts `request` to /generate, and yields each server-sent event. */
export async function* streamGeneration(request, signal) {
  const body = JSON.stringify({ ...request, stream: true });
  const response = await fetchRoute("generate", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partialLine = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new APIError(500, event.error.message);
      yield event;
    }
  }
  throw new Error("the stream ended early");
}
