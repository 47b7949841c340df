// Describe elements as plain values, and bring the document in line with them. Elements are kept
// between refreshes, and with them the focus, the scroll positions and any selected text.
// Strings only ever become text nodes and attributes, so nothing here can be read as markup.

const SVG = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path"]);
// Control characters, and those that would reverse the text around them.
const UNPRINTABLE = /[\u0000-\u0008\u000b-\u001f\u007f-\u009f\u202a-\u202e\u2066-\u2069]/g;
const drawn = new WeakMap();

/** An element, as in h("a.chip", {href}, "text"). Null, false and "" among children are left out. */
export function h(selector, properties, ...children) {
  const kept = children.flat(Infinity).filter((child) => child || child === 0);
  return { selector, properties: properties ?? {}, children: kept };
}

/** Make `parent` hold these children. Those with a `key` follow it when the order changes. */
export function patch(parent, children) {
  if (isUnchanged(parent, children)) return;
  const unused = new Map();
  for (const node of parent.childNodes) unused.set(drawn.get(node)?.identity ?? node, node);
  const counts = new Map();
  const pairs = children.map((child) => {
    const name = child.selector ? `${child.selector} ${child.properties.key ?? ""}` : "text";
    counts.set(name, (counts.get(name) ?? 0) + 1);
    const identity = `${name} ${counts.get(name)}`;
    const node = unused.get(identity) ?? create(child, identity);
    unused.delete(identity);
    return [node, child];
  });
  for (const node of unused.values()) node.remove();
  let next = parent.firstChild;
  for (const [node, child] of pairs) {
    if (node === next || holdsFocus(node)) {
      // Moving it would drop the focus, so those that it has overtaken move instead.
      next = node.nextSibling;
    } else {
      parent.insertBefore(node, next);
    }
    update(node, child);
  }
}

function isUnchanged(parent, children) {
  const nodes = parent.childNodes;
  return (
    nodes.length === children.length &&
    children.every((child, index) => drawn.get(nodes[index])?.child === child)
  );
}

function holdsFocus(node) {
  return node.isConnected && node.contains(document.activeElement);
}

function create(child, identity) {
  const [tag, ...classes] = child.selector?.split(".") ?? [];
  let node;
  if (!tag) node = document.createTextNode("");
  else if (SVG_TAGS.has(tag)) node = document.createElementNS(SVG, tag);
  else node = document.createElement(tag);
  if (classes.length) node.setAttribute("class", classes.join(" "));
  drawn.set(node, { identity, properties: {} });
  return node;
}

function update(node, child) {
  if (!child.selector) {
    const text = String(child).replace(UNPRINTABLE, "\ufffd");
    if (node.data !== text) node.data = text;
    return;
  }
  const record = drawn.get(node);
  if (record.child === child) return;
  record.child = child;
  // Children first, since a select can only take the value of an option that it has.
  if (child.children.length || node.firstChild) patch(node, child.children);
  for (const name in { ...record.properties, ...child.properties }) {
    setProperty(node, name, child.properties[name], record.properties[name]);
  }
  record.properties = child.properties;
}

function setProperty(node, name, value, before) {
  if (name === "value") {
    if (node.value !== value) node.value = value;
  } else if (value === before || name === "key") {
    return;
  } else if (name.startsWith("on")) {
    node[name] = value;
  } else if (name.startsWith("--")) {
    // The content security policy forbids style attributes, and allows this.
    node.style.setProperty(name, value ?? "");
  } else if (value == null || value === false) {
    node.removeAttribute(name);
  } else {
    node.setAttribute(name, value);
  }
}

let draw;
let isDue = false;

/** Keep `root` filled with what `describe` returns. */
export function mount(root, describe) {
  draw = () => {
    isDue = false;
    patch(root, h("div", null, describe()).children);
  };
  draw();
}

/** Draw again, once the present event has been handled. */
export function redraw() {
  if (!isDue) queueMicrotask(draw);
  isDue = true;
}
