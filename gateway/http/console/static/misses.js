// Misses by cause and place, costliest first.

import { h } from "./dom.js";
import { feed } from "./feeds.js";
import { NONE, seconds, whole, words } from "./format.js";
import {
  answered,
  conversationLink,
  culprits,
  figure,
  gauge,
  name,
  notice,
  panel,
  quiet,
  table,
  tag,
  text,
} from "./parts.js";
import { scope } from "./view.js";

const LIMIT = 10;

export const cause = (miss) => [
  h("b", {}, words(miss.cause)),
  miss.place && [quiet(" at "), h("code", {}, name(miss.place))],
];

export const party = (miss) => (miss.party ? tag(miss.party) : NONE);

// The ledger puts commands between backticks.
export const remedy = (miss) =>
  (miss.remedy ?? NONE).split("`").map((piece, index) => (index % 2 ? h("code", {}, piece) : piece));

export const missKey = (miss) => `${miss.cause} ${miss.place ?? ""}`.trim();

// `whose` is a column that says where each miss happened.
export function missTable(misses, whose) {
  const mostS = Math.max(...misses.map((miss) => miss.lost_s));
  const columns = [
    text("Cause and place", cause),
    figure("Prefill lost", (miss) => gauge(seconds(miss.lost_s), miss.lost_s, mostS, "lost")),
    whose,
    figure("Tokens", (miss) => whole(miss.lost_tokens)),
    figure("Calls", (miss) => whole(miss.calls)),
    text("Party", party),
    text("Remedy", remedy, "prose"),
  ];
  return table("Misses", columns, misses, (miss) => ({ key: missKey(miss) }));
}

const tenants = (miss) =>
  culprits(miss.examples, miss.tenants, (example) => [
    seconds(example.lost_s),
    example.conversation && [quiet(" · "), conversationLink(example, "example", missKey(miss))],
  ]);

export function misses(view) {
  const ranked = feed("misses", "misses", { ...scope(view), limit: LIMIT });
  return panel(
    "misses",
    "Misses",
    ranked.data?.misses.length === LIMIT
      ? `The ${LIMIT} that lost most modelled prefill`
      : "By modelled prefill lost",
    answered(ranked, ({ misses }) =>
      misses.length
        ? missTable(misses, text("Tenants", tenants, "culprits"))
        : notice("No misses."),
    ),
  );
}
