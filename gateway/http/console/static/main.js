// Draw the page that the address names, and again whenever an answer comes.

import { conversation } from "./conversation.js";
import { h, patch } from "./dom.js";
import { following, refreshAll, refreshDue } from "./feeds.js";
import { fleetFeed } from "./fleet.js";
import { clock } from "./format.js";
import { overview } from "./overview.js";
import { OVERVIEW, PAGE, address, currentView, go, redraw } from "./view.js";

const [main, controls, live, trouble, search] = ["main", "#controls", "#live", "#trouble", "#search"].map(
  (selector) => document.querySelector(selector),
);

let paused = false;
// Each try with a revoked key would make the browser ask for another.
let refused = false;
let frame = null;
let drawnConversation = currentView().conversation;
// Whether to scroll to the chosen call, once it is drawn.
let revealing = Boolean(currentView().call);

function draw() {
  cancelAnimationFrame(frame);
  frame = null;
  const view = currentView();
  const feeds = following(() => {
    // It is asked for often and is cheap to answer, so on every page it shows that the gateway is alive.
    fleetFeed();
    const page = view.conversation ? conversation(view) : overview(view);
    patch(controls, page.controls);
    patch(main, page.body);
  });
  document.title = view.conversation ? `${view.conversation} · Warmline` : "Warmline";
  main.setAttribute(
    "aria-busy",
    feeds.some((feed) => feed.outdated),
  );
  drawStatus(feeds);
  if (revealing) revealChosen();
}

function revealChosen() {
  const chosen = main.querySelector("#chosen");
  if (!chosen) return;
  revealing = false;
  // The call's bar too, if the screen has room for both.
  for (const element of [chosen.parentElement, chosen]) element.scrollIntoView({ block: "nearest" });
}

function drawStatus(feeds) {
  // An unknown conversation is its page's to explain.
  const failed = feeds.filter(
    ({ error, url }) => error && !(error.status === 404 && url.includes("/explain?")),
  );
  refused = failed.some(({ error }) => [401, 403].includes(error.status));
  const stale = [...failed, ...feeds.filter((feed) => feed.late)];
  const fault = failed[0]?.error.message.replace(/\.?$/, ".") ?? "The gateway is slow to answer.";
  patch(trouble, stale.length > 0 && h("p", {}, h("b", {}, fault), " ", advice(stale, failed[0]?.error)));
  const state = stale.length ? "Not live" : paused ? "Paused" : "Live";
  patch(
    live,
    h(
      "span",
      { class: `state ${state === "Live" ? "up" : ""}` },
      h("i", { "aria-hidden": "true" }, state === "Live" ? "●" : "◌"),
      state,
    ),
    h("button", { onclick: togglePause }, paused ? "Resume" : "Pause"),
  );
}

function advice(stale, error) {
  if (refused) return "Reload the page to give an admin key.";
  if (error?.status === 400) return h("a", { href: PAGE }, "Clear the filters");
  const keptS = stale.filter((feed) => feed.data && !feed.outdated).map((feed) => feed.loadedAtS);
  return [
    keptS.length > 0 && `Figures date from ${clock(Math.min(...keptS))} UTC. `,
    error ? !paused && "Trying again." : "Still waiting.",
  ];
}

function togglePause() {
  paused = !paused;
  if (!paused) refreshAll();
  redraw();
}

function arrive({ type, detail }) {
  const { conversation, call } = currentView();
  revealing = type === "moved" && Boolean(call) && !detail.keepScroll;
  const isNewPage = conversation !== drawnConversation;
  drawnConversation = conversation;
  draw();
  if (!isNewPage) return;
  main.focus({ preventScroll: true });
  // On Back, the browser restores the position.
  if (type === "moved") scrollTo(0, 0);
}

addEventListener("redraw", () => (frame ??= requestAnimationFrame(draw)));
addEventListener("moved", arrive);
addEventListener("popstate", arrive);

addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link || event.button || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  go(PAGE + link.search);
});

search.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = search.elements.conversation.value.trim();
  if (text) go(address({ ...OVERVIEW, conversation: text }));
});

setInterval(() => !paused && !refused && !document.hidden && refreshDue(), 1000);
draw();
