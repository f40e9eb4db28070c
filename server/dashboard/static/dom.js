// DOM helpers. Strings always become text nodes, and are never parsed as HTML.

export const getElement = (id) => document.getElementById(id);

export function setText(id, text) {
  getElement(id).textContent = text;
}

export function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** Returns a row of a `.bars` grid. Its bar fills `fraction` of the track. */
export function createBarRow(className, name, fraction, value, note) {
  const bar = createElement("span", "bar");
  bar.style.width = `${100 * Math.min(1, fraction)}%`;
  bar.hidden = !fraction;
  return createElement(
    "div",
    className,
    createElement("span", "name", name),
    createElement("span", "track", bar),
    createElement("span", "size", value),
    createElement("span", "note", note),
  );
}

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
