// Who used the fleet: conversations, and tenants.

import { h } from "./dom.js";
import { callsIn, failed } from "./failures.js";
import { feed } from "./feeds.js";
import { brief, moment, percent, seconds, whole } from "./format.js";
import { cost, gpuSeconds, perTurn } from "./gpu.js";
import { answered, conversationLink, figure, name, notice, panel, table, tenantLink, text } from "./parts.js";
import { removedTokens } from "./removed.js";
import { address, scope } from "./view.js";

// A column whose rows can be put in order by `size`.
const sortable = (title, size, format) => ({ ...figure(title, (row) => format(size(row), row)), size });

const CALLS = sortable("Calls", (row) => row.calls, whole);
const INPUT = sortable("Input", (row) => row.input_tokens, brief);
const HIT_RATE = sortable(
  "Hit rate",
  (row) => (row.input_tokens ? row.cached_tokens / row.input_tokens : null),
  (_, row) => percent(row.cached_tokens, row.input_tokens),
);
const GPU = sortable("GPU seconds", (row) => row.gpu_s, gpuSeconds);
const COST = sortable("Cost", (row) => row.cost, cost);
const LOST = sortable("Lost", (row) => row.lost_s, seconds);

export function conversationTable(
  rows,
  label = (row) => (row.name ? name(row.name) : h("code", {}, row.conversation)),
) {
  const columns = [
    text("Conversation", (row) => conversationLink(row, label(row))),
    text("Tenant", (row) => name(row.tenant)),
    GPU,
    rows.some((row) => row.cost) && COST,
    LOST,
    CALLS,
    INPUT,
    HIT_RATE,
    figure("Latest call", (row) => moment(row.last_s)),
  ];
  return table("Conversations", columns, rows, (row) => ({ key: `${row.conversation} ${row.tenant}` }));
}

export function conversations(view) {
  const order = view.order === "heaviest" ? "heaviest" : "recent";
  const tab = (label, value) =>
    h(
      "a",
      { href: address({ order: value }), "aria-current": order === label.toLowerCase() && "true" },
      label,
    );
  return panel(
    "conversations",
    "Conversations",
    h(
      "nav",
      { class: "tabs", "aria-label": "Order of conversations" },
      tab("Recent", null),
      tab("Heaviest", "heaviest"),
    ),
    answered(feed("conversations", "conversations", { ...scope(view), order }), ({ conversations }) =>
      conversations.length
        ? conversationTable(conversations)
        : notice("No conversation had its latest call in this range."),
    ),
  );
}

// The largest first, and those without a figure last. Ties stay in the ledger's order, by input tokens.
function sorted(rows, size) {
  return rows.toSorted((a, b) => (size(b) ?? -1) - (size(a) ?? -1));
}

export function tenants(usage, view) {
  const failures = Map.groupBy(usage.data?.failures ?? [], (row) => row.tenant);
  const figures = new Map([
    ["gpu", GPU],
    ["lost", LOST],
    ["failed", sortable("Failed", (row) => callsIn(failures.get(row.tenant) ?? []), failed)],
    ["cost", COST],
    ["per-turn", sortable("GPU seconds per turn", (row) => row.gpu_s_per_turn, (_, row) => perTurn(row))],
    ["calls", CALLS],
    ["input", INPUT],
    ["hit-rate", HIT_RATE],
    ["spent", sortable("Prefill spent", (row) => row.prefill_s, seconds)],
    ["removed", sortable("Removed", removedTokens, brief)],
  ]);
  if (!usage.data?.total.cost) figures.delete("cost");
  const by = figures.has(view.sort) ? view.sort : "gpu";
  const columns = [
    text("Tenant", tenantLink),
    ...[...figures].map(([sort, column]) => ({ ...column, href: address({ sort }), sorted: sort === by })),
  ];
  return panel(
    "tenants",
    "Tenants",
    "Choose a column's title to sort by it",
    answered(usage, ({ groups }) =>
      table("Tenants", columns, sorted(groups, figures.get(by).size), (row) => ({ key: row.tenant ?? "" })),
    ),
  );
}
