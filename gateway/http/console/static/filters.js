// The tenant, model and days that the overview covers.

import { h } from "./dom.js";
import { feed } from "./feeds.js";
import { DAY_S, isoDay } from "./format.js";
import { ALL_TIME, address, go, scope } from "./view.js";

const RANGES = new Map([
  ["0d", "Today"],
  ["1d", "Since yesterday"],
  ["6d", "Last 7 days"],
  ["29d", "Last 30 days"],
  [ALL_TIME, "All time"],
]);
const CHOSEN_DAYS = "chosen";
const MAX_OPTIONS = 500;
const OPTIONS_EVERY_S = 120;

// Values travel as JSON, in which no name can pass for "all".
const select = (label, options, chosen, choose) =>
  h(
    "select",
    { "aria-label": label, onchange: (event) => go(address(choose(JSON.parse(event.target.value)))) },
    options.map(([value, text]) => {
      const json = JSON.stringify(value);
      return h("option", { value: json, "data-key": json, selected: value === chosen }, text);
    }),
  );

function nameFilter(view, field, label, usage) {
  const names = (usage?.groups ?? []).slice(0, MAX_OPTIONS).map((group) => group[field] ?? "");
  const known = [...new Set([...names, view[field]])].filter((name) => name !== null).sort();
  const options = [[null, `All ${field}s`], ...known.map((name) => [name, name || "(none)"])];
  return select(label, options, view[field], (name) => ({ [field]: name }));
}

function dayOf(text, otherwise) {
  const given = !text || text === ALL_TIME ? otherwise : text;
  return /^\d{1,5}d$/.test(given) ? isoDay(Date.now() / 1000 - parseInt(given) * DAY_S) : given;
}

function applyDays(event) {
  event.preventDefault();
  const { since, until } = event.target.elements;
  if (since.value && until.value && since.value > until.value) {
    until.setCustomValidity("The last day is before the first day.");
    until.reportValidity();
  } else go(address({ since: since.value || ALL_TIME, until: until.value || null }));
}

// A day that is being typed passes through days that are not meant, so nothing applies until it is submitted.
function dayForm(days) {
  const input = (name, label) =>
    h("input", { type: "date", name, "aria-label": label, value: days[name], min: "1970-01-01", max: "9999-12-31" });
  const forgetFault = ({ currentTarget }) => currentTarget.elements.until.setCustomValidity("");
  return h(
    "form",
    { onsubmit: applyDays, onchange: forgetFault },
    input("since", "First day"),
    input("until", "Last day"),
    h("button", {}, "Apply"),
  );
}

function rangeFilter(view) {
  const preset = !view.until && RANGES.has(view.since);
  const days = { since: dayOf(view.since, preset ? "89d" : ""), until: dayOf(view.until, "0d") };
  return [
    select(
      "Time range",
      [...RANGES, [CHOSEN_DAYS, "Choose days…"]],
      preset ? view.since : CHOSEN_DAYS,
      (since) => (since === CHOSEN_DAYS ? days : { since, until: null }),
    ),
    !preset && dayForm(days),
  ];
}

// The lists of names are asked for after `usage` has come, so that they hold up nothing.
export function filters(view, usage) {
  const others = (by) =>
    usage.data && feed(`${by}s`, "usage", { ...scope(view), [by]: null, by, limit: 1 }, OPTIONS_EVERY_S).data;
  return h(
    "div",
    { class: "filters", role: "group", "aria-label": "Filters" },
    nameFilter(view, "tenant", "Tenant", view.tenant === null ? usage.data : others("tenant")),
    nameFilter(view, "model", "Model", others("model")),
    rangeFilter(view),
  );
}
