// The headline figures, of the filtered calls or of one conversation.

import { h } from "./dom.js";
import { NONE, brief, count, percent, seconds, whole } from "./format.js";
import { tiles } from "./parts.js";

const LABELS = [
  "Hit rate",
  "Tokens prefilled",
  "Saved by the cache",
  "Prefill spent",
  "Lost to misses",
  "Calls",
];

const figures = (total) => [
  [
    percent(total.cached_tokens, total.input_tokens),
    `${brief(total.cached_tokens)} of ${brief(total.input_tokens)} tokens`,
  ],
  [brief(total.input_tokens - total.cached_tokens), `${brief(total.distinct_tokens)} were distinct`],
  [seconds(total.saved_s), `${percent(total.saved_s, total.saved_s + total.prefill_s)}, modelled`],
  [seconds(total.prefill_s), "modelled"],
  [seconds(total.lost_s), `${percent(total.lost_s, total.prefill_s)} of spent`],
  [
    whole(total.calls),
    total.estimated_calls ? `${whole(total.estimated_calls)} estimated` : count(total.turns, "turn"),
  ],
];

const NOT_CACHED = ["input_tokens", "distinct_tokens", "prefill_s"];

// Embeddings and the like count as calls, but no cache could have served them.
export function withoutPooling({ total, tasks = {} }) {
  const less = (name) => Object.values(tasks).reduce((left, part) => left - part[name], total[name]);
  return { ...total, ...Object.fromEntries(NOT_CACHED.map((name) => [name, Math.max(0, less(name))])) };
}

export function totals(total, outdated = false) {
  const shown = total ? figures(total) : LABELS.map(() => [NONE, "\u00a0"]);
  return h(
    "section",
    { id: "totals", class: outdated && "outdated", "aria-label": "Totals" },
    tiles(LABELS.map((label, index) => [label, ...shown[index]])),
  );
}
