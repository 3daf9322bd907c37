// Updating. Replacing a panel's HTML would close an open menu, lose the scroll position and wipe a half-typed number.

/** Whether the reader is typing in this box, or dragging this slider. */
function isInUse(input) {
  if (input.type === "range") return performance.now() - (input.touchedAt ?? -Infinity) < 700;
  return input.edited && input.getRootNode().activeElement === input;
}

/** A node is replaced when this differs, and so loses its scroll position and its open folds. */
function kindOf(node) {
  return `${node.nodeName} ${node.dataset?.action} ${node.dataset?.plot} ${node.dataset?.id}`;
}

function morphElement(element, wanted) {
  const {value, checked} = wanted; // read first: morphing moves the children out of `wanted`
  for (const name of element.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") element.removeAttribute(name);
  }
  for (const attribute of wanted.attributes) {
    if (element.getAttribute(attribute.name) !== attribute.value) element.setAttribute(attribute.name, attribute.value);
  }
  morph(element, wanted);

  // An input at rest is set back to what the kernel holds.
  if (element.type === "checkbox") {
    element.checked = checked;
  } else if (element.matches("input, textarea, select") && !isInUse(element) && element.value !== value) {
    element.value = value;
  }
}

/** Makes the children of `parent` like those of `wantedParent`, and changes only what differs. */
function morph(parent, wantedParent) {
  const wantedNodes = [...wantedParent.childNodes];
  for (const [index, wanted] of wantedNodes.entries()) {
    const node = parent.childNodes[index];
    if (!node) {
      parent.append(wanted);
    } else if (kindOf(node) !== kindOf(wanted)) {
      node.replaceWith(wanted);
    } else if (node.nodeType !== Node.ELEMENT_NODE) {
      if (node.data !== wanted.data) node.data = wanted.data;
    } else if (!node.dataset.plot) {
      morphElement(node, wanted);
    }
  }
  while (parent.childNodes.length > wantedNodes.length) parent.lastChild.remove();
}

/** A panel's content as nodes. A box whose value was refused keeps that value. */
function parse(content) {
  const template = document.createElement("template");
  template.innerHTML = content.html;
  for (const [action, text] of Object.entries(content.refused)) {
    const box = template.content.querySelector(`input[type=text][data-action="${CSS.escape(action)}"]`);
    box?.setAttribute("value", text);
    box?.setAttribute("aria-invalid", "true");
  }
  return template.content;
}

const GUARD_MS = 700; // longer than a slow double click, and shorter than anyone needs to read a pair

/** Holds back each button with `data-guard` that is new or has a new meaning. */
function guardButtons(section, isFirstDrawing) {
  for (const button of section.querySelectorAll("button[data-guard]")) {
    if (button.guarded !== button.dataset.guard && !isFirstDrawing) {
      clearTimeout(button.guardTimer);
      button.guardTimer = setTimeout(() => {
        button.guardTimer = null;
        button.removeAttribute("aria-disabled");
      }, GUARD_MS);
    }
    button.guarded = button.dataset.guard;
    if (button.guardTimer) button.setAttribute("aria-disabled", "true");
  }
}
