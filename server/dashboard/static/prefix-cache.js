// The panels of the prefix cache: the state in each tier, and whether prompt tokens hit or why they missed.

import { createBarRow, getElement, setText } from "./dom.js";
import { formatBytes, formatCount, formatNumber, formatPercent } from "./format.js";

const TIER_LABELS = new Map(Object.entries({ host: "Host memory", disk: "Disk" }));

/** For each miss reason: its label in the panel, and its explanation after a completion. */
export const MISS_REASONS = new Map(
  Object.entries({
    new_prefix: { label: "new prefix", explanation: "the rest is new" },
    evicted: { label: "evicted", explanation: "the rest had been evicted" },
    no_snapshot: { label: "no snapshot", explanation: "the rest had no state snapshot" },
    disabled: { label: "disabled", explanation: "prefix caching is off for this request" },
  }),
);

const formatTier = (name) => TIER_LABELS.get(name) ?? name;

export function renderTiers(snapshot, point) {
  const budgets = snapshot.sumBy("cache_tier_budget_bytes", "tier");
  const usedBytes = snapshot.sumBy("cache_tier_bytes", "tier");
  const tiers = [["Block pool", point.active + point.reusable, snapshot.sum("cache_budget_bytes")]];
  for (const [name, budget] of budgets) tiers.push([formatTier(name), usedBytes.get(name) ?? 0, budget]);
  const rows = tiers.map(([name, used, budget]) =>
    createBarRow("reusable", name, used / (budget || 1), formatBytes(used), `of ${formatBytes(budget)}`),
  );
  getElement("tiers").replaceChildren(...rows);
  const evicted = `${formatBytes(snapshot.sum("cache_evicted_bytes_total"))} evicted from the pool so far.`;
  setText("tiers-note", budgets.size ? evicted : `${evicted} --disk-cache would keep evicted state.`);
}

export function renderPrefixLookups(snapshot) {
  const tierHits = snapshot.sumBy("cache_tier_hit_tokens_total", "tier");
  const numPoolHits = snapshot.sum("prefix_cache_hits_total") - snapshot.sum("cache_tier_hit_tokens_total");
  const outcomes = [["reusable", "Hit: block pool", Math.max(0, numPoolHits)]];
  for (const [name, numTokens] of tierHits) outcomes.push(["reusable", `Hit: ${formatTier(name).toLowerCase()}`, numTokens]);
  for (const [reason, numTokens] of snapshot.sumBy("prefix_cache_miss_tokens_total", "reason")) {
    outcomes.push(["formula", `Miss: ${MISS_REASONS.get(reason)?.label ?? reason}`, numTokens]);
  }
  const numQueried = snapshot.sum("prefix_cache_queries_total");
  const rows = outcomes.map(([color, name, numTokens]) => {
    const fraction = numTokens / (numQueried || 1);
    return createBarRow(color, name, fraction, formatNumber(numTokens), formatPercent(fraction));
  });
  getElement("lookups").replaceChildren(...rows);
  const total = formatCount(numQueried, "prompt token");
  setText("lookups-note", `Of ${total} so far. The rest could not hit: a prompt's last block is always computed.`);
}
