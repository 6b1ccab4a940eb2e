// The pieces that panels share.

import { h, svg } from "./dom.js";
import { NONE } from "./format.js";
import { address } from "./view.js";

// Text that a client chose. It can neither reorder its neighbours nor widen its column.
export const name = (text) => (text ? h("bdi", { class: "name", title: text }, text) : NONE);

export const quiet = (...children) => h("span", { class: "quiet" }, children);
export const notice = (...children) => h("p", { class: "notice" }, children);
export const tag = (text, kind = "") => h("span", { class: `tag ${kind}` }, text);

export const conversationLink = ({ conversation, tenant }, label) =>
  h("a", { href: address({ conversation, of: tenant ?? "", call: null }) }, label);

export const panel = (id, title, aside, ...body) =>
  h(
    "section",
    { id, class: "panel", "aria-labelledby": `${id}-title` },
    h(
      "div",
      { class: "heading" },
      h("h2", { id: `${id}-title` }, title),
      h("div", { class: "aside" }, aside),
    ),
    body,
  );

// What `draw` makes of a feed's answer, or why there is none.
export function answered({ data, error, outdated }, draw) {
  if (!data) return notice(error ? "Not available." : "Loading…");
  return h("div", { class: outdated && "outdated" }, draw(data));
}

export const tiles = (figures) =>
  h(
    "dl",
    { class: "tiles" },
    figures.map(([label, value, detail]) =>
      h(
        "div",
        {},
        h("dt", {}, label),
        h("dd", { class: "value" }, value),
        h("dd", { class: "quiet" }, detail),
      ),
    ),
  );

// A figure, and its share drawn beside it.
export const gauge = (text, part, all, kind) =>
  h(
    "span",
    { class: "gauge" },
    text,
    svg(
      "svg",
      { "aria-hidden": "true" },
      svg("rect", { class: kind, width: `${all ? (100 * part) / all : 0}%`, height: "100%" }),
    ),
  );

// Columns for `table`.
export const text = (title, cell, kind) => ({ title, cell, kind });
export const figure = (title, cell) => ({ title, cell, kind: "figure" });

// `rowOptions` gives a row's `key` and `kind`, and anything to show `below` it.
export function table(label, columns, rows, rowOptions) {
  const titles = columns.map(({ title, kind }) => h("th", { scope: "col", class: kind }, title));
  const groups = rows.map((row) => {
    const { key, kind, below } = rowOptions(row);
    return h(
      "tbody",
      { "data-key": key, class: kind },
      h(
        "tr",
        {},
        columns.map((column) =>
          h("td", { class: column.kind, "data-title": column.title }, column.cell(row)),
        ),
      ),
      below && h("tr", { class: "below" }, h("td", { colspan: columns.length }, h("div", {}, below))),
    );
  });
  return h(
    "div",
    { class: "scroll", tabindex: 0, role: "group", "aria-label": label },
    h("table", {}, h("thead", {}, h("tr", {}, titles)), groups),
  );
}
