// Each replica's state, load and hit rate. No filter applies here.

import { h } from "./dom.js";
import { feed } from "./feeds.js";
import { NONE, percent, whole, words } from "./format.js";
import { answered, figure, gauge, name, panel, quiet, table, text } from "./parts.js";

const SIGNS = { up: "●", cordoned: "◐", starting: "◌", down: "✕" };

const state = (replica) => [
  h(
    "span",
    { class: `state ${replica.state}` },
    h("i", { "aria-hidden": "true" }, SIGNS[replica.state]),
    words(replica.state),
  ),
  replica.fault && quiet(`: ${replica.fault}`),
];

function replicaTable(replicas, usage) {
  const hours = new Map(usage?.replicas.map((hour) => [hour.replica, hour]));
  const mostTokens = Math.max(...replicas.map((replica) => replica.resident_tokens));
  const hitRate = ({ cached_tokens = 0, input_tokens = 0 } = {}) =>
    gauge(percent(cached_tokens, input_tokens), cached_tokens, input_tokens, "cached");
  const columns = [
    text("Replica", (r) => name(r.url)),
    text("State", state),
    text("Models", (r) => name(r.models.join(", "))),
    figure("Running", (r) => whole(r.running_calls)),
    figure("Waiting", (r) => whole(r.waiting_calls)),
    figure("Queued tokens", (r) => whole(r.queued_tokens)),
    figure("Conversations", (r) => whole(r.resident_conversations)),
    figure("Resident tokens", (r) => gauge(whole(r.resident_tokens), r.resident_tokens, r.kv_tokens ?? mostTokens, "plain")),
    figure("Calls, 1 h", (r) => (usage ? whole(hours.get(r.url)?.calls ?? 0) : NONE)),
    figure("Hit rate, 1 h", (r) => hitRate(hours.get(r.url))),
  ];
  return table("Replicas", columns, replicas, (replica) => ({ key: replica.url }));
}

const waiting = ({ waiting_calls }) => (waiting_calls ? `, ${whole(waiting_calls)} waiting for room` : "");

export function fleet() {
  const now = feed("fleet", "fleet", {}, 3);
  const usage = feed("replica-usage", "replica-usage");
  const up = now.data?.replicas.filter((replica) => replica.state === "up");
  return panel(
    "fleet",
    ["Fleet", up && quiet(` ${up.length} of ${now.data.replicas.length} up${waiting(now.data)}`)],
    "Now, unfiltered. Resident tokens are the gateway's model, not the engine's count.",
    answered(now, ({ replicas }) => replicaTable(replicas, usage.data)),
  );
}
