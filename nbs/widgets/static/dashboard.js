// The page's side of every panel. It draws figures, swaps in new HTML without disturbing the reader, and tells the
// kernel what was clicked. It knows nothing about training.

// Drawing. The report uses this part too.

/** Draws a figure with the size and text colour of its element, so that it follows the theme. */
function paint(Plotly, plot, figure) {
  const {color, fontFamily: family} = getComputedStyle(plot);
  const {data, layout} = JSON.parse(JSON.stringify(figure)); // plotly writes into what it is given
  layout.width = plot.clientWidth;
  layout.height = plot.clientHeight;
  layout.font = {color, family, size: 11};
  layout.hoverlabel = {bgcolor: "#222", bordercolor: "#888", font: {color: "#fff", family}, namelength: -1};
  return Plotly.react(plot, data, layout, {displayModeBar: false, typesetMath: false, showTips: false});
}

/** Shows a token's label at once, where the browser's own tooltip would wait a second. */
function addTokenTips(root) {
  const tip = document.createElement("div");
  tip.className = "odpo-tip";
  tip.hidden = true;
  root.append(tip);

  root.addEventListener("mouseleave", () => {
    tip.hidden = true;
  });
  root.addEventListener("mouseover", (event) => {
    const token = event.target.closest(".odpo-token");
    tip.hidden = !token;
    if (!token) return;
    if (token.title) token.dataset.tip = token.title;
    token.removeAttribute("title");
    tip.textContent = token.dataset.tip;

    const frame = root.getBoundingClientRect();
    const box = token.getClientRects()[0];
    tip.style.left = `${Math.max(0, Math.min(box.left - frame.left, frame.width - tip.offsetWidth))}px`;
    tip.style.top = `${box.top - frame.top - tip.offsetHeight - 4}px`;
  });
}

// Loading plotly, which travels with the widget, compressed.

async function unpackPlotly(packed) {
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const source = await new Response(stream).text();
  const module = {exports: {}};
  const notebooksOwn = globalThis.Plotly;
  new Function("module", "define", source)(module);
  globalThis.Plotly = notebooksOwn;
  return module.exports;
}

/** A page unpacks it once, however many panels it shows. */
function loadPlotly(packed) {
  globalThis.odpoPlotly ??= unpackPlotly(packed);
  return globalThis.odpoPlotly;
}

// Updating. Replacing a panel's HTML would close an open menu, lose the scroll position and wipe a half-typed number.

/** Whether the reader is typing in this box, or dragging this slider. */
function isInUse(input) {
  if (input.type === "range") return performance.now() - (input.touchedAt ?? -Infinity) < 700;
  return input.edited && input.getRootNode().activeElement === input;
}

function kindOf(node) {
  return `${node.nodeName} ${node.dataset?.action} ${node.dataset?.plot}`;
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

  // An input at rest is set back to what the kernel holds, so a refused value does not stay on show.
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

// Listening

const reportsAsItMoves = (input) => ["range", "search"].includes(input.type);
const isTextBox = (input) => ["text", "textarea"].includes(input.type);

/** Calls `send(action, value)` for each use of a control in `section`. */
function listen(section, send) {
  function report(control) {
    if (control.type === "checkbox") send(control.dataset.action, control.checked ? "on" : "");
    else send(control.dataset.action, control.value);
  }

  function commit(input) {
    input.edited = false;
    report(input);
  }

  section.addEventListener("click", ({target}) => {
    const button = target.closest("button[data-action]");
    if (!button) return;
    button.setAttribute("aria-busy", "true"); // seen before the kernel has heard of the click
    if ("keys" in section.dataset) section.focus({preventScroll: true});
    report(button);
  });
  section.addEventListener("change", ({target}) => {
    if (!reportsAsItMoves(target) && !isTextBox(target)) commit(target);
  });
  section.addEventListener("focusout", ({target}) => {
    if (isTextBox(target) && target.edited) commit(target);
  });
  section.addEventListener("input", ({target}) => {
    target.touchedAt = performance.now();
    target.edited = true;
    if (!reportsAsItMoves(target)) return;
    target.timer ??= setTimeout(() => {
      target.timer = null;
      report(target);
    }, 120);
  });
  section.addEventListener("keydown", (event) => {
    const {target, key} = event;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
    if (key === "Enter" && !event.shiftKey && isTextBox(target)) {
      if (target.edited) commit(target);
      if (target.dataset.enter) send(target.dataset.enter, "");
    } else {
      const button = section.querySelector(`[data-key~="${CSS.escape(key.toLowerCase())}"]`);
      if (!button) return;
      if (!event.repeat) button.click(); // a key held down counts once
    }
    event.preventDefault();
    event.stopPropagation();
  });
}

// Selecting words in a completion.

const MAX_PHRASE_LENGTH = 200;

/** The range that is selected under `root`, or null. */
function selectedRange(root) {
  const selection = getSelection();
  if (!selection.rangeCount || selection.isCollapsed) return null;
  const range = selection.getRangeAt(0);
  return root.contains(range.startContainer) ? range : null;
}

function completionAround(node) {
  const element = node.nodeType === Node.ELEMENT_NODE ? node : node.parentElement;
  return element.closest("[data-completions] .odpo-text");
}

/** The words that `range` touches in the completion where it begins, each of them whole. */
function selectedWords(range) {
  const completion = completionAround(range.startContainer);
  if (!completion) return "";
  const before = document.createRange();
  before.setStart(completion, 0);
  before.setEnd(range.startContainer, range.startOffset);
  const start = before.toString().length;
  const end = start + range.toString().length;
  const text = completion.textContent;
  if (text.slice(start, end).trim() !== range.toString().trim()) return ""; // it runs on into other text

  const words = [...new Intl.Segmenter(undefined, {granularity: "word"}).segment(text)];
  const touched = words.filter(({index, segment}) => index < end && index + segment.length > start);
  return touched.map(({segment}) => segment).join("").trim();
}

/** Whether making `section` like `wanted` would change a completion in which the reader has selected something. */
function wouldDisturbSelection(section, wanted) {
  const range = selectedRange(section);
  const completion = range && completionAround(range.startContainer);
  if (!completion) return false;
  const path = [];
  for (let node = completion; node !== section; node = node.parentNode) {
    path.unshift([...node.parentNode.childNodes].indexOf(node));
  }
  const successor = path.reduce((node, index) => node?.childNodes[index], wanted);
  return successor?.textContent !== completion.textContent || successor.childNodes.length !== completion.childNodes.length;
}

/** Offers a button under the selected words. A selection alone does nothing: it may be meant for copying. */
function addWhyButton(root, ask) {
  const button = document.createElement("button");
  button.type = "button";
  button.className = "odpo-main odpo-ask";
  button.textContent = "Why?";
  button.hidden = true;
  root.append(button);

  function place() {
    const range = selectedRange(root);
    const words = range ? selectedWords(range) : "";
    const box = words && [...range.getClientRects()].findLast(({width}) => width > 0);
    button.hidden = !box || words.length > MAX_PHRASE_LENGTH;
    if (button.hidden) return;
    button.value = words;
    button.title = `Why does the model write “${words}”?`;
    const frame = root.getBoundingClientRect();
    button.style.left = `${Math.max(0, Math.min(box.right - frame.left - 20, frame.width - button.offsetWidth))}px`;
    button.style.top = `${box.bottom - frame.top + 5}px`;
  }

  root.addEventListener("scroll", place, {capture: true, passive: true});
  button.addEventListener("mousedown", (event) => event.preventDefault()); // which would clear the selection
  button.addEventListener("click", () => {
    getSelection().removeAllRanges();
    ask(button.value);
  });
  return place;
}

// Charts. The browser often shares its processor with the training, so it draws little and rests in between.

const contentAround = (plot) => plot.closest("[data-panel]")?.content;
const figureOf = (plot) => plot.closest("[data-panel]")?.figures[plot.dataset.plot];
const appearanceOf = (plot) => `${plot.clientWidth} ${getComputedStyle(plot).color}`;

/** `figures`, with the old object for each that is as it was. A progress bar can then move beside a chart at rest. */
function keepUnchanged(old, figures) {
  const isSame = (key) => JSON.stringify(old[key]) === JSON.stringify(figures[key]);
  return Object.fromEntries(Object.keys(figures).map((key) => [key, isSame(key) ? old[key] : figures[key]]));
}

function isInSight(plot) {
  const box = plot.getBoundingClientRect();
  return !document.hidden && box.width > 0 && box.bottom > -300 && box.top < innerHeight + 300;
}

/** Milliseconds of rest after drawing `plots`: long if a run is going on and there are few cores. */
function restAfter(plots, took) {
  const running = plots.some((plot) => contentAround(plot)?.status.includes("running"));
  const factor = running && navigator.hardwareConcurrency <= 4 ? 40 : 4;
  return Math.min(took * factor, 8000);
}

/** Keeps the hovered point while the button is down. Else a redraw or a late hover clears it, and the click is lost. */
function holdHoverWhilePressed(plot) {
  let pressed = false;
  const release = () => {
    pressed = false;
  };
  plot.addEventListener("pointerdown", () => {
    pressed = true;
    addEventListener("pointerup", release, {once: true, capture: true});
  });
  plot.addEventListener("pointercancel", release);
  plot.on("plotly_beforehover", () => !pressed);
}

/** Owns the charts under one root: which have been drawn, and when the next drawing may begin. */
class Charts {
  #busy = false;
  #restUntil = 0;
  #drawn = new Set();

  constructor(root, model, onStepClick) {
    this.root = root;
    this.model = model;
    this.onStepClick = onStepClick;
  }

  /** Draws the charts that are in sight and have changed. An urgent call, a new theme or a new width ends a rest. */
  async draw(urgent = false) {
    if (urgent) this.#restUntil = 0;
    if (this.#busy) return;
    const rested = performance.now() >= this.#restUntil;
    const isStale = (plot) => plot.appearance !== appearanceOf(plot) || (rested && plot.figure !== figureOf(plot));
    const due = [...this.root.querySelectorAll("[data-plot]")].filter((plot) => isInSight(plot) && isStale(plot));
    if (!due.length) return;
    this.#busy = true;
    try {
      await this.#drawEach(due);
      await this.purge((plot) => !this.root.contains(plot));
    } finally {
      this.#busy = false;
    }
  }

  async #drawEach(plots) {
    const Plotly = await loadPlotly(this.model.get("_plotly"));
    const began = performance.now();
    const drawnBefore = this.#drawn.size;
    this.#restUntil = Infinity;
    for (const plot of plots.filter(figureOf)) {
      plot.figure = figureOf(plot);
      plot.appearance = appearanceOf(plot);
      await paint(Plotly, plot, plot.figure);
      if (this.#drawn.has(plot)) continue;
      this.#drawn.add(plot);
      holdHoverWhilePressed(plot);
      plot.on("plotly_click", ({points: [point]}) => {
        if (plot.figure.steps) this.onStepClick(point.customdata ?? point.x);
      });
    }
    const took = performance.now() - began;
    this.root.dataset.drawMs = took;
    if (this.#restUntil === 0) return; // an urgent call came meanwhile

    // A chart's first drawing is slow, and says nothing about the next.
    const rest = this.#drawn.size > drawnBefore ? 0 : restAfter(plots, took);
    this.#restUntil = performance.now() + rest;
  }

  /** Frees what plotly holds for the charts that `isGone` picks. */
  async purge(isGone) {
    for (const plot of [...this.#drawn].filter(isGone)) {
      this.#drawn.delete(plot);
      (await globalThis.odpoPlotly).purge(plot);
    }
  }
}

// The widget. Each panel's content is a trait of it, so a reloaded page gets it back with no help from the panel.

/** Gives menus and scroll bars the theme's brightness, judged by the colour of its text. */
function followTheme(root) {
  const red = getComputedStyle(root).color.match(/[0-9.]+/)?.[0];
  root.style.colorScheme = red > 128 ? "dark" : "light";
}

function render({model, el}) {
  const root = document.createElement("div");
  root.className = "odpo-dashboard tex2jax_ignore mathjax_ignore";
  root.dataset.lmSuppressShortcuts = "true";
  root.innerHTML = model.get("_frame");
  el.append(root);
  addTokenTips(root);

  const sections = [...root.querySelectorAll("[data-panel]")];
  const tabs = [...root.querySelectorAll("[data-tab]")];
  const charts = new Charts(root, model, (step) => {
    if (openTab("pairs")) send("pairs", "step", step);
  });

  function send(panel, action, value = "") {
    if (model.comm_live !== false) model.send({panel, action, value: String(value)});
  }

  /** Brings a section up to date. A hidden one waits until its tab is opened, and one with a selection until that ends. */
  function show(section) {
    const before = section.content;
    const content = model.get(`_${section.dataset.panel}`);
    if (section.hidden || content === before) return;
    const template = document.createElement("template");
    template.innerHTML = content.html;
    if (wouldDisturbSelection(section, template.content)) return;
    section.content = content;
    section.figures = keepUnchanged(section.figures ?? {}, content.figures);
    morph(section, template.content);
    charts.draw(before?.revision !== content.revision || before?.status !== content.status);
  }

  /** Returns whether there is such a tab. */
  function openTab(key) {
    if (!tabs.some((tab) => tab.dataset.tab === key)) return false;
    for (const tab of tabs) {
      const section = sections.find((candidate) => candidate.dataset.panel === tab.dataset.tab);
      if (!section.hidden && tab.dataset.tab !== key) send(tab.dataset.tab, "leave");
      section.hidden = tab.dataset.tab !== key;
      tab.setAttribute("aria-selected", !section.hidden);
      show(section);
    }
    send(key, "open");
    return true;
  }

  const updates = new Map();
  for (const section of sections) {
    updates.set(`change:_${section.dataset.panel}`, () => show(section));
    listen(section, (action, value) => {
      if (selectedRange(section)) getSelection().removeAllRanges(); // else it would hold back the answer
      send(section.dataset.panel, action, value);
    });
    show(section);
  }

  const why = sections.find((section) => section.dataset.panel === "why");
  const placeWhyButton = why && addWhyButton(root, (words) => {
    openTab("why");
    send("why", "trace", words);
    why.querySelector("input")?.focus();
  });
  function onSelection() {
    sections.forEach(show);
    placeWhyButton?.();
  }
  document.addEventListener("selectionchange", onSelection);

  for (const [event, update] of updates) model.on(event, update);
  for (const tab of tabs) tab.addEventListener("click", () => openTab(tab.dataset.tab));
  const timer = setInterval(() => {
    followTheme(root);
    charts.draw();
  }, 300);

  // The kernel counts the views, so that it computes nothing for a cleared output.
  send("", "shown");
  if (why && !why.hidden) send("why", "open");
  return () => {
    clearInterval(timer);
    document.removeEventListener("selectionchange", onSelection);
    for (const [event, update] of updates) model.off(event, update);
    charts.purge(() => true);
    try {
      send("", "gone");
    } catch {
      // the kernel went first
    }
  };
}

export default {render};
