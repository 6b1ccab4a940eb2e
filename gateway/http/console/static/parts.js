// The pieces that panels share.

import { h, svg } from "./dom.js";
import { NONE, whole } from "./format.js";
import { OVERVIEW, address } from "./view.js";

// Text that a client chose. It can neither reorder its neighbours nor widen its column. It wraps and is never
// cut, since two names can differ anywhere.
export const name = (text) => (text ? h("bdi", { class: "name" }, text) : NONE);

export const quiet = (...children) => h("span", { class: "quiet" }, children);
export const notice = (...children) => h("p", { class: "notice" }, children);
export const note = (...children) => h("p", { class: "note" }, children);
export const tag = (text, kind = "") => h("span", { class: `tag ${kind}` }, text);

export const conversationLink = ({ conversation, tenant }, label, miss = null) =>
  h("a", { href: address({ ...OVERVIEW, conversation, of: tenant ?? "", miss }) }, label);

export const tenantLink = ({ tenant }) =>
  h("a", { href: address({ tenant: tenant ?? "" }) }, tenant ? name(tenant) : "(none)");

// The first few of `count` tenants, a line each, with what `detail` says of it.
export const culprits = (rows, count, detail) => [
  rows.map((row) => h("div", {}, tenantLink(row), " ", detail(row))),
  count > rows.length && h("div", {}, quiet(`and ${whole(count - rows.length)} more`)),
];

// Pairs of a label and a value.
export const facts = (pairs) =>
  h(
    "dl",
    { class: "facts" },
    pairs.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );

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

// A column with an `href` has a title that sorts the table, and is `sorted` while it does.
const titleCell = ({ title, kind, href, sorted }) =>
  h("th", { scope: "col", class: kind, "aria-sort": sorted && "descending" }, href ? h("a", { href }, title) : title);

// `rowOptions` gives a row's `key` and `kind`, and anything to show `below` it. A column can be `false`.
export function table(label, maybeColumns, rows, rowOptions) {
  const columns = maybeColumns.filter(Boolean);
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
    h("table", {}, h("thead", {}, h("tr", {}, columns.map(titleCell))), groups),
  );
}
