// Text that caps and cuts kept from the model. It shows once there is any, and never among the savings.

import { brief, whole } from "./format.js";
import { answered, figure, name, panel, quiet, table, text } from "./parts.js";

export const removedTokens = (sums) => sums.capped_tokens + sums.cut_tokens;

// Each row has a policy's sums. A release that did not count such calls left tokens under none.
function policyTable(rows) {
  const columns = [
    text("Policy", (row) => (row.calls === null ? quiet("Not recorded") : name(row.policy))),
    figure("Calls shortened", (row) => (row.calls === null ? quiet("Not recorded") : whole(row.calls))),
    figure("Tokens removed", (row) => whole(removedTokens(row))),
    figure("By caps", (row) => whole(row.capped_tokens)),
    figure("By cuts", (row) => whole(row.cut_tokens)),
  ];
  return table("Text removed", columns, rows, (row) => ({ key: row.policy ?? " " }));
}

const sum = (rows, field) => rows.reduce((total, row) => total + row[field], 0);

function usageTable({ total, shortened }) {
  const rows = Object.entries(shortened).map(([policy, sums]) => ({ ...sums, policy }));
  const left = (field) => total[field] - sum(rows, field);
  const rest = { calls: null, capped_tokens: left("capped_tokens"), cut_tokens: left("cut_tokens") };
  return policyTable(removedTokens(rest) > 0 ? [...rows, rest] : rows);
}

const removedPanel = (tokens, body) =>
  tokens > 0 &&
  panel("removed", "Text removed", `The model did not see ${brief(tokens)} tokens. They are no saving.`, body);

export function removed(usage) {
  const total = usage.data?.total;
  return total && removedPanel(removedTokens(total), answered(usage, usageTable));
}

export function removedFrom(calls) {
  const shortened = calls.filter(removedTokens);
  const rows = [...new Set(shortened.map((call) => call.policy))].map((policy) => {
    const own = shortened.filter((call) => call.policy === policy);
    return {
      policy,
      calls: own.length,
      capped_tokens: sum(own, "capped_tokens"),
      cut_tokens: sum(own, "cut_tokens"),
    };
  });
  return removedPanel(sum(rows, "capped_tokens") + sum(rows, "cut_tokens"), policyTable(rows));
}
