// Calls that ended in an error, and whose they were. It shows once there are any.

import { h } from "./dom.js";
import { count, percent, whole, words } from "./format.js";
import { answered, culprits, figure, panel, quiet, table, text } from "./parts.js";

const MAX_TENANTS = 3;

export const callsIn = (rows) => rows.reduce((total, row) => total + row.calls, 0);

export const failed = (calls) => h("span", { class: calls > 0 && "failed" }, whole(calls));

// An engine's refusal that has no code is filed under its status.
export const outcomeWords = (outcome) => (/^\d+$/.test(outcome) ? `Status ${outcome}` : words(outcome));

function failureTable({ failures, groups }) {
  const allCalls = new Map(groups.map((group) => [group.tenant, group.calls]));
  const kinds = [...Map.groupBy(failures, (row) => row.outcome)]
    .map(([outcome, rows]) => ({ outcome, rows, calls: callsIn(rows) }))
    .sort((a, b) => b.calls - a.calls);
  const share = (row) => [whole(row.calls), quiet(` · ${percent(row.calls, allCalls.get(row.tenant))} of its calls`)];
  const columns = [
    text("Error", (kind) => h("b", {}, outcomeWords(kind.outcome))),
    figure("Calls", (kind) => whole(kind.calls)),
    text("Tenants", ({ rows }) => culprits(rows.slice(0, MAX_TENANTS), rows.length, share), "culprits wide"),
  ];
  return table("Failed calls", columns, kinds, (kind) => ({ key: kind.outcome }));
}

export function failures(usage) {
  const calls = callsIn(usage.data?.failures ?? []);
  return (
    calls > 0 &&
    panel("failures", "Failed calls", `${count(calls, "call")} ended in an error`, answered(usage, failureTable))
  );
}
