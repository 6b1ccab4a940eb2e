// GPU seconds and their cost. What was not measured is unknown, and never 0.

import { NONE, UNKNOWN, count, fineSeconds, money, percent, whole } from "./format.js";
import { answered, figure, gauge, note, panel, table, text } from "./parts.js";

const AT_LEAST = "≥\u00a0";

// Each takes one call, or sums of calls of which only some may be known.
const unknownCalls = (sums) => sums.calls - sums.metered_calls || 0;

export const gpuSeconds = (value, sums = {}) =>
  value === null ? UNKNOWN : (unknownCalls(sums) ? AT_LEAST : "") + fineSeconds(value);

export const perTurn = (sums) => (sums.turns ? gpuSeconds(sums.gpu_s_per_turn) : NONE);

export const cost = (value, sums = {}) =>
  value === null ? UNKNOWN : (unknownCalls(sums) || sums.unpriced_gpu_s ? AT_LEAST : "") + money(value);

// `idle` is null where it does not apply: it is the fleet's, and no tenant's or conversation's.
function gpuTable({ total, idle = null }) {
  const allS = total.gpu_s + (idle?.gpu_s ?? 0);
  const lines = [
    { label: "Prefill", kind: "prefilled", gpu_s: total.gpu_prefill_s, sums: total },
    { label: "Decode", kind: "decoded", gpu_s: total.gpu_decode_s, sums: total },
    { label: "All calls", kind: "plain", gpu_s: total.gpu_s, cost: total.cost, sums: total },
    // Days from before GPU seconds were kept have no idle time either.
    idle && { label: "Idle", kind: "plain", gpu_s: allS ? idle.gpu_s : total.gpu_s, cost: idle.cost, sums: idle },
  ];
  const share = ({ gpu_s, kind }) => gpu_s !== null && gauge(percent(gpu_s, allS), gpu_s, allS, kind);
  const columns = [
    text("Time", (line) => line.label),
    figure("GPU seconds", (line) => gpuSeconds(line.gpu_s, line.sums)),
    !unknownCalls(total) && figure("Share", share),
    (total.cost > 0 || idle?.cost > 0) && figure("Cost", (line) => "cost" in line && cost(line.cost, line.sums)),
  ];
  return [
    table("GPU time", columns, lines.filter(Boolean), (line) => ({ key: line.label })),
    unknownCalls(total) > 0 &&
      note(`GPU seconds are unknown for ${whole(unknownCalls(total))} of ${count(total.calls, "call")}.`),
  ];
}

export const gpuTime = (usage) =>
  panel(
    "gpu",
    "GPU time",
    usage.data?.idle === null && "Idle time belongs to no tenant",
    answered(usage, gpuTable),
  );
