// What the reader is looking at. All of it is in the address, so that it can be shared and Back works.

// `of` is the tenant of the conversation, which the `tenant` filter need not be. `miss` is the cause and
// place to show when no `call` is given.
const FIELDS = ["tenant", "model", "since", "until", "order", "sort", "conversation", "of", "miss", "call"];
const DEFAULT_SINCE = "6d";

export const ALL_TIME = "all";
export const OVERVIEW = { conversation: null, of: null, miss: null, call: null };
// Without any user name and password that the address had, which `fetch` refuses.
export const PAGE = location.origin + location.pathname;

export function currentView() {
  const given = new URLSearchParams(location.search);
  const view = Object.fromEntries(FIELDS.map((name) => [name, given.get(name)]));
  return { ...view, since: view.since || (view.until ? ALL_TIME : DEFAULT_SINCE), until: view.until || null };
}

export function query(fields) {
  const given = Object.entries(fields).filter(([, value]) => value !== null);
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export function address(changes) {
  const view = { ...currentView(), ...changes };
  return PAGE + query({ ...view, since: view.since === DEFAULT_SINCE && !view.until ? null : view.since });
}

// The filters as the ledger's routes take them.
export const scope = ({ tenant, model, since, until }) => ({
  tenant,
  model,
  since: since === ALL_TIME ? null : since,
  until,
});

export const redraw = () => dispatchEvent(new Event("redraw"));

export function go(url, { replace = false, keepScroll = false } = {}) {
  if (url !== PAGE + location.search) history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new CustomEvent("moved", { detail: { keepScroll } }));
}
