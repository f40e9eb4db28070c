// Formats numbers for display.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

const formatDigits = (value, maxDigits = 3) => value.toLocaleString("en", { maximumSignificantDigits: maxDigits });

export const formatNumber = (value) => (value >= 100 ? Math.round(value).toLocaleString("en") : formatDigits(value, 2));
export const formatCount = (value, noun) => `${formatNumber(value)} ${noun}${value === 1 ? "" : "s"}`;
export const formatRatio = (value) => `${formatDigits(value, value < 1 ? 2 : 3)}×`;
export const formatPercent = (fraction) => `${fraction > 0 && fraction < 0.01 ? "<1" : Math.round(100 * fraction)}%`;

export function formatBytes(value) {
  const exponent = Math.min(BYTE_UNITS.length - 1, Math.floor(Math.log2(Math.max(1, value)) / 10));
  const scaled = value / 1024 ** exponent;
  return `${formatDigits(scaled, scaled < 1000 ? 3 : 4)}\u00a0${BYTE_UNITS[exponent]}`;
}

export function formatSeconds(value) {
  return value < 1 ? `${formatDigits(1000 * value)}\u00a0ms` : `${formatDigits(value)}\u00a0s`;
}
