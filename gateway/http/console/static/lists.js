// Who used the fleet: conversations, and tenants.

import { h } from "./dom.js";
import { feed } from "./feeds.js";
import { brief, moment, percent, seconds, whole } from "./format.js";
import { answered, conversationLink, figure, name, notice, panel, table, text } from "./parts.js";
import { removedTokens } from "./removed.js";
import { address, scope } from "./view.js";

const CALLS = figure("Calls", (row) => whole(row.calls));
const INPUT = figure("Input", (row) => brief(row.input_tokens));
const HIT_RATE = figure("Hit rate", (row) => percent(row.cached_tokens, row.input_tokens));
const LOST = figure("Lost", (row) => seconds(row.lost_s));

export function conversationTable(
  rows,
  label = (row) => (row.name ? name(row.name) : h("code", {}, row.conversation)),
) {
  const columns = [
    text("Conversation", (row) => conversationLink(row, label(row))),
    text("Tenant", (row) => name(row.tenant)),
    CALLS,
    INPUT,
    HIT_RATE,
    LOST,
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

export function tenants(usage) {
  const columns = [
    text("Tenant", (row) =>
      h("a", { href: address({ tenant: row.tenant ?? "" }) }, row.tenant ? name(row.tenant) : "(none)"),
    ),
    CALLS,
    INPUT,
    HIT_RATE,
    figure("Spent", (row) => seconds(row.prefill_s)),
    LOST,
    figure("Removed", (row) => brief(removedTokens(row))),
  ];
  return panel(
    "tenants",
    "Tenants",
    "By input tokens",
    answered(usage, ({ groups }) => table("Tenants", columns, groups, (row) => ({ key: row.tenant ?? "" }))),
  );
}
