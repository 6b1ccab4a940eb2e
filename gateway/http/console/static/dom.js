// Build elements, and bring the page up to date with them. A string is always text, never markup.

const HANDLERS = ["onclick", "onchange", "onsubmit", "onkeydown", "onpointermove", "onpointerleave", "onblur"];

const isShown = (value) => value !== null && value !== undefined && value !== false;
const flat = (children) => children.flat(Infinity).filter(isShown);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (HANDLERS.includes(name)) element[name] = value;
    else if (isShown(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...flat(children));
  return element;
}

export const h = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Only what differs is touched, so focus, selected text and scroll positions outlast a refresh.
export function patch(parent, ...children) {
  const focused = document.activeElement;
  const wanted = document.createDocumentFragment();
  wanted.append(...flat(children));
  patchChildren(parent, wanted);
  if (focused?.isConnected && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

// A node is known by its key or id, or else by its place among its like.
function byIdentity(parent) {
  const seen = new Map();
  return new Map(
    [...parent.childNodes].map((node) => {
      const kind = `${node.nodeName} ${node.dataset?.key ?? node.id ?? ""}`;
      seen.set(kind, (seen.get(kind) ?? 0) + 1);
      return [`${seen.get(kind)} ${kind}`, node];
    }),
  );
}

function patchChildren(parent, model) {
  const [present, wanted] = [byIdentity(parent), byIdentity(model)];
  for (const [identity, node] of present) if (!wanted.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, fresh] of wanted) {
    const node = present.get(identity) ?? fresh;
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (node !== fresh) patchNode(node, fresh);
  }
}

function patchNode(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) === value) continue;
    node.setAttribute(name, value);
    // Once a control has been used, its attribute no longer sets its value.
    if (name === "value" && "value" in node && node.value !== value) node.value = value;
  }
  for (const name of HANDLERS) node[name] = model[name];
  const chosen = model instanceof HTMLSelectElement ? model.value : null;
  patchChildren(node, model);
  if (chosen !== null && node.value !== chosen) node.value = chosen;
}
