// The page of one conversation, or of those that share a name.

import { callPanels, isMiss } from "./calls.js";
import { h } from "./dom.js";
import { feed } from "./feeds.js";
import { count, moment, whole } from "./format.js";
import { gpuTime } from "./gpu.js";
import { conversationTable } from "./lists.js";
import { missKey, missTable } from "./misses.js";
import { facts, name, notice, panel, quiet, text } from "./parts.js";
import { removedFrom } from "./removed.js";
import { totals } from "./totals.js";
import { OVERVIEW, address } from "./view.js";

const MAX_KINDS = 5;
const MAX_LINKS = 4;

const title = (heading, pairs = []) => h("div", { id: "title" }, h("h1", {}, name(heading)), facts(pairs));

// By cause and place, costliest first, each with the numbers of its calls.
function rankedMisses(calls) {
  const kinds = new Map();
  for (const call of calls.filter(isMiss)) {
    const key = missKey(call);
    if (!kinds.has(key)) kinds.set(key, { ...call, calls: 0, lost_s: 0, lost_tokens: 0, numbers: [] });
    const kind = kinds.get(key);
    kind.calls = kind.numbers.push(call.number);
    kind.lost_s += call.lost_s;
    kind.lost_tokens += call.lost_tokens;
  }
  return [...kinds.values()].sort((a, b) => b.lost_s - a.lost_s || b.lost_tokens - a.lost_tokens);
}

function missesPanel(calls) {
  const kinds = rankedMisses(calls);
  const links = ({ numbers }) => [
    numbers.slice(0, MAX_LINKS).map((call) => h("a", { href: address({ call }) }, whole(call))),
    numbers.length > MAX_LINKS && quiet(`and ${whole(numbers.length - MAX_LINKS)} more`),
  ];
  return panel(
    "misses",
    "Misses",
    kinds.length > MAX_KINDS
      ? `The costliest ${MAX_KINDS} of ${count(kinds.length, "kind")}`
      : "By modelled prefill lost",
    kinds.length
      ? missTable(kinds.slice(0, MAX_KINDS), text("In calls", links, "links"))
      : notice("No misses."),
  );
}

// With the two figures that the first page's totals have, and a conversation's lack.
const headline = ({ total, calls }) => ({
  ...total,
  gpu_s_per_turn: total.metered_calls === total.calls ? total.gpu_s / total.turns : null,
  failed_calls: calls.filter((call) => call.failed).length,
});

function one(found, view) {
  const calls = found.calls.map((call, index) => ({ ...call, number: index + 1 }));
  const about = [
    ["Id", h("code", {}, name(found.conversation))],
    ["Tenant", name(found.tenant)],
    ["Model", name(found.model)],
    ["First call", moment(found.first_s)],
    ["Latest call", moment(found.last_s)],
  ];
  const heading = [title(found.name ?? found.conversation, about), totals(headline(found))];
  if (!calls.length)
    return [heading, panel("empty", "Calls", null, notice("Its calls are past the ledger's retention."))];
  const [bars, list] = callPanels(calls, view);
  return [heading, removedFrom(calls), bars, missesPanel(calls), gpuTime({ data: found }), list];
}

function several({ matches, conversations }) {
  const rows = conversations.map((found) => ({ ...found, ...found.total }));
  return panel(
    "matches",
    `${count(matches, "conversation")} have this name`,
    matches > rows.length && `The latest ${rows.length}`,
    conversationTable(rows, (row) => h("code", {}, row.conversation)),
  );
}

function absence({ error, outdated }) {
  if (outdated) return "Loading…";
  if (error.status !== 404) return "Not available.";
  return [
    "The ledger has no conversation with this id or name. Give the whole of it, as the ",
    h("code", {}, "x-warmline-conversation"),
    " response header has it.",
  ];
}

function body(view) {
  const explained = feed("explain", "explain", { conversation: view.conversation, tenant: view.of });
  const { data, outdated } = explained;
  if (outdated || !data)
    return [title(view.conversation), panel("empty", "Conversation", null, notice(absence(explained)))];
  return data.matches > 1 ? [title(view.conversation), several(data)] : one(data.conversations[0], view);
}

export const conversation = (view) => ({
  controls: h("a", { class: "back", href: address(OVERVIEW) }, "← Overview"),
  body: body(view),
});
