// Stacked bars with a cursor. Positions are percentages, so a chart fits any width without being drawn again.

import { h, svg } from "./dom.js";

const share = (part, all) => `${((100 * part) / all).toFixed(3)}%`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

// The least round number that is at least `value`, and whose half is round too.
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value || 1));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= value);
}

export function slotAt(event, slots) {
  const { left, width } = event.currentTarget.getBoundingClientRect();
  return Math.max(0, Math.min(slots - 1, Math.floor(((event.clientX - left) / width) * slots)));
}

// What makes an element a slider over `count` places, for keys and screen readers. `at` counts from 0.
export function slider({ label, count, at, valueText, stride, move }) {
  const steps = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };
  Object.assign(steps, { PageDown: -stride, PageUp: stride, Home: -count, End: count });
  return {
    role: "slider",
    tabindex: 0,
    "aria-label": label,
    "aria-valuemin": 1,
    "aria-valuemax": count,
    "aria-valuenow": at + 1,
    "aria-valuetext": valueText,
    onkeydown(event) {
      if (!(event.key in steps) || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      move(Math.max(0, Math.min(count - 1, at + steps[event.key])));
    },
  };
}

export const swatch = (kind) =>
  svg(
    "svg",
    { class: "swatch", "aria-hidden": "true" },
    svg("rect", { class: kind, width: "100%", height: "100%" }),
  );

export const legend = (items) =>
  h(
    "ul",
    { class: "legend" },
    items.filter(Boolean).map(([sign, label, value]) => h("li", {}, sign, label, value && h("b", {}, value))),
  );

// A bar has `values` for the `kinds` from the bottom up, and may have a `kind`, a `mark` above and a `tick` below.
export function chart({ bars, kinds, slots = bars.length, cursor, axis, controls }) {
  const top = ceiling(Math.max(...bars.map((bar) => sum(bar.values))));
  const levels = [0, 0.5, 1].map((level) => ({ y: share(1 - level, 1), label: axis(level * top) }));
  const gap = slots > 100 ? 0.1 : 0.2;

  function stack({ values, kind, mark, tick }, slot) {
    const [x, middle, width] = [slot + gap / 2, slot + 0.5, 1 - gap].map((part) => share(part, slots));
    const parts = values.map((value, index) => {
      const y = share(top - sum(values.slice(0, index + 1)), top);
      return value > 0 && svg("rect", { class: kinds[index], x, width, y, height: share(value, top) });
    });
    return svg(
      "g",
      { class: `bar ${kind ?? ""}` },
      parts,
      mark && svg("text", { class: "mark", x: middle, y: share(top - sum(values), top), dy: -4 }, mark),
      tick && svg("text", { class: "tick", x: middle, y: "100%", dy: 15 }, tick),
    );
  }

  return h(
    "div",
    { class: "chart" },
    h(
      "div",
      { class: "plot", ...controls },
      svg(
        "svg",
        { "aria-hidden": "true" },
        svg("rect", {
          class: "cursor",
          x: share(Math.max(0, cursor), slots),
          width: cursor < 0 ? 0 : share(1, slots),
          height: "100%",
        }),
        levels.map(({ y, label }) => [
          svg("line", { x2: "100%", y1: y, y2: y }),
          svg("text", { class: "level", x: -8, y, dy: 4 }, label),
        ]),
        bars.map(stack),
      ),
    ),
  );
}

// Every bar in little room, as one path for each kind, with a frame around the bars from `start` to `end`.
export function strip({ bars, kinds, start, end, onclick }) {
  const top = bars.reduce((most, bar) => Math.max(most, sum(bar.values)), 1);
  const path = (index) =>
    bars.map(
      ({ values }, x) => `M${x} ${top - sum(values.slice(0, index))}v${-values[index]}h1v${values[index]}z`,
    );
  const marks = bars.map((bar, x) => (bar.values[kinds.indexOf("lost")] ? `M${x + 0.5} ${top}V0` : ""));
  return svg(
    "svg",
    {
      class: "strip",
      viewBox: `0 0 ${bars.length} ${top}`,
      preserveAspectRatio: "none",
      "aria-hidden": "true",
      onclick,
    },
    svg("path", { class: "marks", d: marks.join("") }),
    kinds.map((kind, index) => svg("path", { class: kind, d: path(index).join("") })),
    svg("rect", { class: "frame", x: start, width: end - start, height: top }),
  );
}
