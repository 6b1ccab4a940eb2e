// The first page.

import { h } from "./dom.js";
import { callsIn, failures } from "./failures.js";
import { feed } from "./feeds.js";
import { filters } from "./filters.js";
import { fleet } from "./fleet.js";
import { DAY_S, isoDay } from "./format.js";
import { gpuTime } from "./gpu.js";
import { conversations, tenants } from "./lists.js";
import { misses } from "./misses.js";
import { answered, facts, name, notice, panel } from "./parts.js";
import { removed } from "./removed.js";
import { savings } from "./savings.js";
import { tiers } from "./tiers.js";
import { totals, withoutPooling } from "./totals.js";
import { ALL_TIME, PAGE, address, scope } from "./view.js";

function noCalls({ tenant, model, since, until }) {
  const everything = address({ tenant: null, model: null, since: ALL_TIME, until: null });
  const noneMatch = notice("No calls match these filters. ", h("a", { href: everything }, "Show all calls"));
  const noneYet = notice(
    "No calls yet. Point an OpenAI client at ",
    h("code", {}, new URL("v1", PAGE).href),
    ".",
  );
  if (tenant !== null || model !== null || until) return noneMatch;
  if (!since) return noneYet;
  const earlier = feed("earlier", "series", { until: isoDay(Date.parse(since) / 1000 - DAY_S) });
  return answered(earlier, ({ points }) => (points.length ? noneMatch : noneYet));
}

// A drop-down list cannot wrap, so on a narrow screen it may show only the start of a name.
function chosenNames({ tenant, model }) {
  const pairs = Object.entries({ Tenant: tenant, Model: model }).filter(([, chosen]) => chosen);
  return pairs.length > 0 && facts(pairs.map(([label, chosen]) => [label, name(chosen)]));
}

export function overview(view) {
  const usage = feed("usage", "usage", { ...scope(view), limit: 1 });
  const total = usage.data?.total;
  const controls = filters(view, usage);
  const heading = [h("h1", { class: "unseen" }, "Overview"), chosenNames(view)];
  if (total?.calls === 0)
    return { controls, body: [heading, fleet(), panel("empty", "Calls", null, noCalls(usage.data.scope))] };
  return {
    controls,
    body: [
      heading,
      totals(total && { ...withoutPooling(usage.data), failed_calls: callsIn(usage.data.failures) }, usage.outdated),
      failures(usage),
      removed(usage),
      tiers(usage),
      fleet(),
      h("div", { id: "savings", class: "pair" }, gpuTime(usage), savings(view)),
      tenants(usage, view),
      misses(view),
      conversations(view),
    ],
  };
}
