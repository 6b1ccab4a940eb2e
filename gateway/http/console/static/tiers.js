// Which KV tier the cached tokens came from. It shows once any were reloaded.

import { brief, percent, seconds } from "./format.js";
import { answered, panel, tiles } from "./parts.js";

function figures({ total }) {
  const { cached_tokens: cached, ram_tokens: ram, disk_tokens: disk } = total;
  const part = (label, tokens) => [label, percent(tokens, cached), `${brief(tokens)} tokens`];
  return tiles([
    part("From the GPU", cached - ram - disk),
    part("From RAM", ram),
    part("From disk", disk),
    ["Reloading", seconds(total.reload_s), "modelled"],
  ]);
}

export function tiers(usage) {
  const total = usage.data?.total;
  return (
    total?.ram_tokens + total?.disk_tokens > 0 &&
    panel("tiers", "KV tiers", "Shares of the cached tokens, by the gateway's model.", answered(usage, figures))
  );
}
