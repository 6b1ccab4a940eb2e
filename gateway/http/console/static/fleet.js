// Each replica's state, load and hit rate. No filter applies here.

import { h } from "./dom.js";
import { feed } from "./feeds.js";
import { NONE, brief, percent, whole, words } from "./format.js";
import { answered, figure, gauge, name, panel, quiet, table, text } from "./parts.js";

const SIGNS = { up: "●", cordoned: "◐", starting: "◌", unused: "○", down: "✕" };

const state = (replica) => [
  h(
    "span",
    { class: `state ${replica.state}` },
    h("i", { "aria-hidden": "true" }, SIGNS[replica.state]),
    words(replica.state),
  ),
  replica.fault && quiet(`: ${replica.fault}`),
];

function hourColumns(usage, replicaOf) {
  const hours = new Map(usage?.replicas.map((hour) => [hour.replica, hour]));
  const hitRate = ({ cached_tokens = 0, input_tokens = 0 } = {}) =>
    gauge(percent(cached_tokens, input_tokens), cached_tokens, input_tokens, "cached");
  return [
    figure("Calls, 1 h", (r) => (usage ? whole(hours.get(replicaOf(r))?.calls ?? 0) : NONE)),
    figure("Hit rate, 1 h", (r) => hitRate(hours.get(replicaOf(r)))),
  ];
}

function hostedTable(models, usage) {
  const columns = [
    text("Hosted model", (m) => name(m.name)),
    text("Latest call", state),
    text("Provider", (m) => name(m.provider)),
    figure("Running", (m) => whole(m.running_calls)),
    ...hourColumns(usage, (m) => m.replica),
  ];
  return table("Hosted models", columns, models, (model) => ({ key: model.replica }));
}

function cacheSizes({ kv_tokens, tiers }) {
  const size = (tier, tokens) => (tokens ? `${tier}\u00a0${brief(tokens)}` : tier);
  if (!tiers) return kv_tokens ? size("GPU", kv_tokens) : NONE;
  return [size("GPU", tiers.gpu_tokens), size("RAM", tiers.ram_tokens), tiers.disk && "disk"].filter(Boolean).join(", ");
}

function replicaTable(replicas, usage) {
  const mostTokens = Math.max(...replicas.map((replica) => replica.resident_tokens));
  const columns = [
    text("Replica", (r) => name(r.url)),
    text("State", state),
    text("Models", (r) => h("div", { class: "names" }, r.models.map(name))),
    text("KV tokens", cacheSizes, "labelled"),
    figure("Running", (r) => whole(r.running_calls)),
    figure("Waiting", (r) => whole(r.waiting_calls)),
    figure("Queued tokens", (r) => whole(r.queued_tokens)),
    figure("Conversations", (r) => whole(r.resident_conversations)),
    figure("Resident tokens", (r) => gauge(whole(r.resident_tokens), r.resident_tokens, r.kv_tokens ?? mostTokens, "plain")),
    ...hourColumns(usage, (r) => r.url),
  ];
  return table("Replicas", columns, replicas, (replica) => ({ key: replica.url }));
}

const waiting = ({ waiting_calls }) => (waiting_calls ? `, ${whole(waiting_calls)} waiting for room` : "");

export const fleetFeed = () => feed("fleet", "fleet", {}, 2);

export function fleet() {
  const now = fleetFeed();
  const usage = feed("replica-usage", "replica-usage");
  const up = now.data?.replicas.filter((replica) => replica.state === "up");
  return panel(
    "fleet",
    ["Fleet", now.data?.replicas.length > 0 && quiet(` ${up.length} of ${now.data.replicas.length} up${waiting(now.data)}`)],
    "Now, unfiltered. Resident tokens are the gateway's model, not the engine's count.",
    answered(now, ({ replicas, hosted }) => [
      (replicas.length > 0 || hosted.length === 0) && replicaTable(replicas, usage.data),
      hosted.length > 0 && hostedTable(hosted, usage.data),
    ]),
  );
}
