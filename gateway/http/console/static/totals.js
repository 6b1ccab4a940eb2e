// The headline figures, of the filtered calls or of one conversation.

import { h } from "./dom.js";
import { failed } from "./failures.js";
import { NONE, brief, count, percent, seconds, whole } from "./format.js";
import { gpuSeconds, perTurn } from "./gpu.js";
import { tiles } from "./parts.js";

// Each label, with its figure and the line below that.
const FIGURES = {
  "GPU seconds per turn": (total) => [
    perTurn(total),
    total.gpu_s === null ? "not measured" : `${gpuSeconds(total.gpu_s, total)} in all`,
  ],
  "Prefill time saved": (total) => [
    seconds(total.saved_s),
    `${percent(total.saved_s, total.saved_s + total.prefill_s)}, by the cache`,
  ],
  "Prefill spent": (total) => [seconds(total.prefill_s), "modelled"],
  "Lost to misses": (total) => [seconds(total.lost_s), `${percent(total.lost_s, total.prefill_s)} of spent`],
  "Hit rate": (total) => [
    percent(total.cached_tokens, total.input_tokens),
    `${brief(total.cached_tokens)} of ${brief(total.input_tokens)} tokens`,
  ],
  "Tokens prefilled": (total) => [
    brief(total.input_tokens - total.cached_tokens),
    `${brief(total.distinct_tokens)} were distinct`,
  ],
  "Failed calls": (total) => [failed(total.failed_calls), `${percent(total.failed_calls, total.calls)} of calls`],
  Calls: (total) => [
    whole(total.calls),
    total.estimated_calls ? `${whole(total.estimated_calls)} estimated` : count(total.turns, "turn"),
  ],
};

const NOT_CACHED = ["input_tokens", "distinct_tokens", "prefill_s"];

// Embeddings and the like count as calls, but no cache could have served them.
export function withoutPooling({ total, tasks = {} }) {
  const less = (name) => Object.values(tasks).reduce((left, part) => left - part[name], total[name]);
  return { ...total, ...Object.fromEntries(NOT_CACHED.map((name) => [name, Math.max(0, less(name))])) };
}

export const totals = (total, outdated = false) =>
  h(
    "section",
    { id: "totals", class: outdated && "outdated", "aria-label": "Totals" },
    tiles(Object.entries(FIGURES).map(([label, of]) => [label, ...(total ? of(total) : [NONE, "\u00a0"])])),
  );
