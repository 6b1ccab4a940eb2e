// GPU seconds, prefill seconds and tokens over time. The charts share a cursor.

import { chart, legend, slider, slotAt, swatch } from "./chart.js";
import { feed } from "./feeds.js";
import { DAY_S, HOUR_S, brief, day, minute, moment, seconds, whole } from "./format.js";
import { gpuSeconds } from "./gpu.js";
import { answered, panel } from "./parts.js";
import { redraw, scope } from "./view.js";

const MAX_HOURLY_DAYS = 7;
const MIN_SLOTS = 24;
const MAX_TICKS = 5;
const NOTHING = { calls: 0, metered_calls: 0, input_tokens: 0, cached_tokens: 0, prefill_s: 0, saved_s: 0, lost_s: 0 };

// A chart's parts, from the bottom up.
const GPU = [
  { kind: "prefilled", label: "Prefill", of: (point) => point.gpu_prefill_s ?? 0 },
  { kind: "decoded", label: "Decode", of: (point) => point.gpu_decode_s ?? 0 },
];
const SECONDS = [
  { kind: "lost", label: "Spent on misses", of: (point) => point.lost_s },
  { kind: "prefilled", label: "Other spent", of: (point) => Math.max(0, point.prefill_s - point.lost_s) },
  { kind: "cached", label: "Saved by the cache", of: (point) => point.saved_s },
];
const TOKENS = [
  { kind: "prefilled", label: "Prefilled", of: (point) => point.input_tokens - point.cached_tokens },
  { kind: "cached", label: "Cached", of: (point) => point.cached_tokens },
];

// The start of the period under the cursor.
let cursorS = null;

addEventListener("popstate", () => moveCursor(null));

function moveCursor(atS) {
  if (atS !== cursorS) redraw();
  cursorS = atS;
}

function step({ since, until }) {
  const daysAgo = (text) =>
    /^\d+d$/.test(text) ? parseInt(text) : Math.floor((Date.now() - Date.parse(text)) / 1000 / DAY_S);
  return daysAgo(since) - daysAgo(until ?? "0d") < MAX_HOURLY_DAYS ? "hour" : "day";
}

// A point for every period, since the ledger gives none for one without calls. A long empty start is left out.
function periods({ points, step_s, scope }) {
  const startOf = (date) => Date.parse(date) / 1000;
  const endS = Math.min(Date.now() / 1000, scope.until ? startOf(scope.until) + DAY_S - 1 : Infinity);
  const lastS = Math.max(endS - (endS % step_s), points.at(-1)?.at_s ?? 0);
  const paddedS = Math.max(lastS - (MIN_SLOTS - 1) * step_s, scope.since ? startOf(scope.since) : 0);
  const firstS = Math.min(paddedS, points[0]?.at_s ?? lastS);
  const known = new Map(points.map((point) => [point.at_s, point]));
  return Array.from({ length: (lastS - firstS) / step_s + 1 }, (_, slot) => {
    const at_s = firstS + slot * step_s;
    return known.get(at_s) ?? { at_s, ...NOTHING };
  });
}

const periodName = ({ step_s }) =>
  cursorS === null
    ? `Total, and by ${step_s === HOUR_S ? "hour" : "day"}`
    : (step_s === HOUR_S ? moment : day)(cursorS);

function plot(series, title, parts, format, axis) {
  const points = periods(series);
  const slots = Math.max(MIN_SLOTS, points.length);
  const hourly = series.step_s === HOUR_S;
  const stride =
    (hourly ? [6, 12, 24, 48] : [7, 14, 28]).find((n) => n * MAX_TICKS >= slots) ??
    Math.ceil(slots / MAX_TICKS);
  const tick = (atS) => (atS / series.step_s) % stride === 0 && (atS % DAY_S ? minute(atS) : day(atS));
  const cursor = points.findIndex((point) => point.at_s === cursorS);
  const read = cursor < 0 ? points : [points[cursor]];
  const sum = (of) => read.reduce((total, point) => total + of(point), 0);
  const counts = { calls: sum((point) => point.calls), metered_calls: sum((point) => point.metered_calls) };
  const readings = parts.map((part) => format(sum(part.of), counts));
  const move = (slot) => moveCursor(points[slot]?.at_s ?? null);
  const point = (event) => move(slotAt(event, slots));
  const valueText = `${periodName(series)}: ${parts.map((part, index) => `${part.label} ${readings[index]}`).join(", ")}`;
  return [
    legend(parts.map((part, index) => [swatch(part.kind), part.label, readings[index]]).reverse()),
    chart({
      bars: points.map((point) => ({ values: parts.map((part) => part.of(point)), tick: tick(point.at_s) })),
      kinds: parts.map((part) => part.kind),
      slots,
      cursor,
      axis,
      controls: {
        ...slider({
          label: title,
          count: points.length,
          at: cursor < 0 ? points.length : cursor,
          valueText,
          stride,
          move,
        }),
        "aria-valuenow": cursor < 0 ? points.length : cursor + 1,
        onpointermove: point,
        onclick: point,
        onpointerleave: () => moveCursor(null),
        onblur: () => moveCursor(null),
      },
    }),
  ];
}

export function savings(view) {
  const series = feed("series", "series", { ...scope(view), step: step(view) });
  const show = (id, title, ...how) =>
    panel(
      id,
      title,
      series.data && periodName(series.data),
      answered(series, (data) => plot(data, title, ...how)),
    );
  const axisS = (value) => `${brief(value)} s`;
  const gpuReading = (value, counts) => gpuSeconds(counts.calls && !counts.metered_calls ? null : value, counts);
  return [
    show("gpu-seconds", "GPU seconds", GPU, gpuReading, axisS),
    show("seconds", "Modelled prefill", SECONDS, seconds, axisS),
    show("tokens", "Input tokens", TOKENS, whole, brief),
  ];
}
