// A minimal virtual DOM. Render functions build nodes with `h`, and `patchChildren` applies only the differences, so
// a refresh preserves focus, scroll position, selection and typed text. Strings are never parsed as HTML.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const DOM_PROPERTIES = new Set(["value", "checked", "open"]);
// Control characters and bidirectional formatting characters.
// biome-ignore lint/suspicious/noControlCharactersInRegex: Matching them is the purpose.
const INVISIBLE_CHARACTERS = /[\0-\x08\x0b\x0c\x0e-\x1f\x7f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]/g;

export function escapeInvisible(text) {
  return text.replace(
    INVISIBLE_CHARACTERS,
    (char) => `‹U+${char.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0")}›`,
  );
}

class VirtualNode {
  constructor(tag, props, children) {
    Object.assign(this, { tag, props, children });
  }
}

/**
 * Creates a virtual node: `h("a.button", {href}, "Text")`. Props are attributes, except for `key`, the `on…` event
 * handlers, the `afterMount` callback, and `vars`, which sets CSS custom properties.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const props = children[0]?.constructor === Object ? { ...children.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return new VirtualNode(tag || "div", props, children);
}

let renderRoot = () => {};
let isRenderScheduled = false;

export function mountApp(root, renderApp) {
  renderRoot = () => patchChildren(root, [renderApp()]);
  scheduleRender();
}

/**
 * Schedules one render in a microtask. It is called automatically after each event handler and when its promise settles.
 */
export function scheduleRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  queueMicrotask(() => {
    isRenderScheduled = false;
    renderRoot();
  });
}

// Adds `children` to `childrenById`. The id is a child's key or its index; empty children still occupy an index.
function flattenChildren(children, path, childrenById) {
  for (const [index, child] of children.entries()) {
    if (Array.isArray(child)) {
      flattenChildren(child, `${path}${index}.`, childrenById);
    } else if (child instanceof VirtualNode) {
      const key = child.props.key == null ? index : `#${child.props.key}`;
      childrenById.set(`${path}${key} ${child.tag}`, child);
    } else if (child != null && child !== false && child !== "") {
      childrenById.set(`${path}${index}`, escapeInvisible(String(child)));
    }
  }
  return childrenById;
}

function patchChildren(parent, children) {
  const nextChildren = flattenChildren(children, "", new Map());
  parent.nodesById ??= new Map();
  const nodes = parent.nodesById;
  for (const [id, node] of nodes) {
    if (nextChildren.has(id)) continue;
    nodes.delete(id);
    node.remove();
  }
  let next = parent.firstChild;
  for (const [id, child] of nextChildren) {
    const isNew = !nodes.has(id);
    if (isNew) nodes.set(id, createNode(child, parent));
    const node = nodes.get(id);
    if (node === next) next = next.nextSibling;
    else if (!isNew && parent.moveBefore) parent.moveBefore(node, next);
    else parent.insertBefore(node, next);
    updateNode(node, child);
    if (isNew) child.props?.afterMount?.(node);
  }
}

function createNode(child, parent) {
  if (typeof child === "string") return document.createTextNode(child);
  const isSvg = child.tag === "svg" || parent.namespaceURI === SVG_NAMESPACE;
  return isSvg ? document.createElementNS(SVG_NAMESPACE, child.tag) : document.createElement(child.tag);
}

function updateNode(node, child) {
  if (typeof child === "string") {
    if (node.data !== child) node.data = child;
    return;
  }
  const previousProps = node.props ?? {};
  node.props = child.props;
  patchChildren(node, child.children); // Before the props: a select needs its options to take a value.
  for (const name in { ...previousProps, ...child.props }) {
    if (previousProps[name] !== child.props[name]) setProp(node, name, child.props[name]);
  }
}

function setProp(node, name, value) {
  if (name === "key" || name === "afterMount") return;
  if (DOM_PROPERTIES.has(name) && node[name] === value) return; // Assigning an equal value would move the caret.
  if (name.startsWith("on")) node.addEventListener(name.slice(2), dispatchToHandler);
  else if (name === "vars")
    for (const [key, cssValue] of Object.entries(value ?? {})) node.style.setProperty(`--${key}`, cssValue);
  else if (DOM_PROPERTIES.has(name)) node[name] = value ?? "";
  else if (value == null || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
  else node.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : escapeInvisible(String(value)));
}

function dispatchToHandler(event) {
  // The Content-Security-Policy forbids native form submission.
  if (event.type === "submit") event.preventDefault();
  event.currentTarget.props[`on${event.type}`]?.(event)?.finally?.(scheduleRender);
  scheduleRender();
}
