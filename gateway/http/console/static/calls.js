// A conversation's calls, as bars and as a table. Both show the page of calls that holds the chosen one.

import { chart, legend, slider, slotAt, strip, swatch } from "./chart.js";
import { h } from "./dom.js";
import { outcomeWords } from "./failures.js";
import { NONE, brief, clock, count, day, seconds, whole, words } from "./format.js";
import { cost, gpuSeconds } from "./gpu.js";
import { cause, missKey, party, remedy } from "./misses.js";
import { figure, name, panel, quiet, table, tag, text } from "./parts.js";
import { removedTokens } from "./removed.js";
import { address, go } from "./view.js";

const PAGE_CALLS = 60;
const MIN_SLOTS = 12;
// In the order of the prompt.
const KINDS = ["cached", "lost", "prefilled"];
const MISS_MARK = "▼";
const FAILED_MARK = "✕";
const OWN = {
  summary: { mark: "S", label: "Gateway's summary" },
  warm: { mark: "W", label: "Gateway's warming" },
};

export const isMiss = (call) => call.cause !== null && call.cause !== "cold";

const prefilled = (call) => call.input_tokens - call.cached_tokens;
const choose = (number, options) => go(address({ call: number }), { replace: true, ...options });

function bar(call) {
  const lost = Math.min(call.lost_tokens, prefilled(call));
  return {
    values: [call.cached_tokens, lost, prefilled(call) - lost],
    kind: call.kind !== "client" && "own",
    mark: OWN[call.kind]?.mark ?? (call.failed ? FAILED_MARK : isMiss(call) && MISS_MARK),
  };
}

const notes = (call) => [
  call.kind !== "client" && tag(OWN[call.kind]?.label ?? call.kind, "own"),
  call.outcome !== "ok" && tag(outcomeWords(call.outcome), "bad"),
  call.cause === "cold" && tag("First call"),
  call.estimated && tag("Estimated"),
  removedTokens(call) > 0 && tag(`${count(removedTokens(call), "token")} removed`, "bad"),
  call.orphaned_result && tag(`Orphaned result: ${call.orphaned_result}`, "bad"),
  call.guard && tag(`Guard: ${call.guard}`, "bad"),
  ["edits", "observed"].map(
    (field) => call[field] && call[field] !== "none" && quiet(`${field}: ${call[field]} `),
  ),
];

const explanation = (call) =>
  isMiss(call) &&
  h(
    "p",
    { class: "miss" },
    h("i", { "aria-hidden": "true" }, `${MISS_MARK} `),
    cause(call),
    call.character !== null && `, character ${whole(call.character)}`,
    " ",
    party(call),
    ` lost ${count(call.lost_tokens, "token")}, ${seconds(call.lost_s)}. `,
    quiet(remedy(call)),
  );

const sizes = (call) =>
  `${whole(call.cached_tokens)} cached, ${whole(prefilled(call))} prefilled in ${seconds(call.prefill_s)}`;

const gpuSentence = (call) =>
  `GPU seconds: ${gpuSeconds(call.gpu_s)}` +
  (call.gpu_s ? `, of which ${gpuSeconds(call.gpu_prefill_s)} prefill and ${gpuSeconds(call.gpu_decode_s)} decode` : "") +
  (call.cost ? `. Cost: ${cost(call.cost)}.` : ".");

const detail = (call) =>
  h(
    "div",
    { id: "chosen" },
    h(
      "p",
      {},
      h("b", {}, `Call ${whole(call.number)} `),
      quiet(`${day(call.at_s)}, ${clock(call.at_s)} `),
      `${sizes(call)} `,
      notes(call),
    ),
    h("p", {}, gpuSentence(call), call.key && [quiet(" Key "), h("code", {}, name(call.key))]),
    explanation(call) || h("p", { class: "quiet" }, "No miss."),
  );

// A button that has nowhere to go keeps the focus, which a disabled one would drop.
const stepTo = (label, call, options) =>
  h("button", { "aria-disabled": !call && "true", onclick: () => call && choose(call.number, options) }, label);

function barsPanel(calls, chosen, start, page) {
  const slots = Math.max(MIN_SLOTS, Math.min(PAGE_CALLS, calls.length));
  const at = chosen.number - 1;
  const isNumbered = ({ number }) => slots === MIN_SLOTS || number === 1 || number % 10 === 0;
  const sign = (mark) => h("i", { class: "sign" }, mark);
  return panel(
    "bars",
    "Input tokens by call",
    [
      stepTo("Previous miss", calls.slice(0, at).findLast(isMiss)),
      stepTo("Next miss", calls.slice(at + 1).find(isMiss)),
    ],
    legend([
      [swatch("cached"), "Cached"],
      [swatch("lost"), "Prefilled again"],
      [swatch("prefilled"), "Prefilled, new"],
      [sign(MISS_MARK), "Miss"],
      calls.some((call) => call.failed) && [sign(FAILED_MARK), "Failed"],
      ...Object.values(OWN).map(({ mark, label }) => [sign(mark), label]),
    ]),
    calls.length > PAGE_CALLS &&
      strip({
        bars: calls.map(bar),
        kinds: KINDS,
        start,
        end: start + page.length,
        onclick: (event) => choose(slotAt(event, calls.length) + 1),
      }),
    chart({
      bars: page.map((call) => ({ ...bar(call), tick: isNumbered(call) && whole(call.number) })),
      kinds: KINDS,
      slots,
      cursor: at - start,
      axis: brief,
      controls: {
        ...slider({
          label: "Call",
          count: calls.length,
          at,
          valueText: `Call ${chosen.number}: ${sizes(chosen)}${isMiss(chosen) ? `. Miss: ${words(chosen.cause)}` : ""}`,
          stride: PAGE_CALLS,
          move: (index) => choose(index + 1),
        }),
        onclick: (event) => choose((page[slotAt(event, slots)] ?? chosen).number),
      },
    }),
    detail(chosen),
  );
}

function listPanel(calls, chosen, start, page) {
  const columns = [
    figure("Call", (call) => h("a", { href: address({ call: call.number }) }, whole(call.number))),
    text("Time", (call) => clock(call.at_s)),
    figure("Turn", (call) => call.turn ?? NONE),
    figure("Round", (call) => call.round ?? NONE),
    figure("Input", (call) => whole(call.input_tokens)),
    figure("Cached", (call) => whole(call.cached_tokens)),
    figure("Prefilled", (call) => whole(prefilled(call))),
    figure("Output", (call) => whole(call.output_tokens)),
    figure("Prefill spent", (call) => seconds(call.prefill_s)),
    figure("GPU prefill", (call) => gpuSeconds(call.gpu_prefill_s)),
    figure("GPU decode", (call) => gpuSeconds(call.gpu_decode_s)),
    calls.some((call) => call.cost) && figure("Cost", (call) => cost(call.cost)),
    figure("First token", (call) =>
      call.first_token_ms === null ? NONE : `${whole(call.first_token_ms)} ms`,
    ),
    text("Replica", (call) => name(call.replica)),
    text("Notes", notes, "prose"),
  ];
  return panel(
    "calls",
    ["Calls", quiet(` ${whole(start + 1)} to ${whole(start + page.length)} of ${whole(calls.length)}`)],
    calls.length > PAGE_CALLS && [
      stepTo("Earlier", calls[start - PAGE_CALLS], { keepScroll: true }),
      stepTo("Later", calls[start + PAGE_CALLS], { keepScroll: true }),
    ],
    table("Calls", columns, page, (call) => ({
      key: call.number,
      kind: call === chosen && "chosen",
      below: explanation(call),
    })),
  );
}

// Without a choice, the first miss is shown: unlike the latest or the costliest, it stays put as calls come.
export function callPanels(calls, view) {
  const misses = calls.filter(isMiss);
  const chosen =
    calls[Number(view.call) - 1] ?? misses.find((call) => missKey(call) === view.miss) ?? misses[0] ?? calls[0];
  const start = chosen.number - 1 - ((chosen.number - 1) % PAGE_CALLS);
  const page = calls.slice(start, start + PAGE_CALLS);
  return [barsPanel(calls, chosen, start, page), listPanel(calls, chosen, start, page)];
}
