// The widget, which the other scripts come before. It knows nothing about training.
// Each panel's content is a trait of it, so a reloaded page gets it back with no help from the panel.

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
  const connection = new Connection(model, sections.map((section) => section.dataset.panel), (isLost) => {
    if (isLost) return showLoss(root);
    root.querySelector(".odpo-lost").remove();
    for (const section of sections) section.content = {...section.content};
    sections.forEach(show);
  });
  const send = connection.send.bind(connection);
  const charts = new Charts(root, model, (run, step) => {
    send("", "focus", `${run ?? "same"} ${step}`);
    openTab("pairs");
  });
  let lastUsed = null; // the key of the panel

  /** Brings a section up to date. A hidden one waits until its tab is opened, and one with a selection until that ends. */
  function show(section) {
    const before = section.content;
    const content = model.get(`_${section.dataset.panel}`);
    if (section.hidden || content === before) return;
    const wanted = parse(content);
    if (wouldDisturbSelection(section, wanted)) return;
    section.content = content;
    section.figures = keepUnchanged(section.figures ?? {}, content.figures);
    const group = section.querySelector(".odpo-group");
    morph(section, wanted);
    guardButtons(section, !before);
    charts.draw(before?.revision !== content.revision || before?.status !== content.status);

    const hasNewPair = "keys" in section.dataset && ![null, group].includes(section.querySelector(".odpo-group"));
    const isAwaited = ["controls", section.dataset.panel].includes(lastUsed) && isInSight(section);
    if (hasNewPair && isAwaited) section.scrollIntoView({block: "nearest"});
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
    lastUsed = key;
    send(key, "open");
    return true;
  }

  const updates = new Map([["msg:custom", (sign) => connection.signOfLife(sign)]]);
  for (const section of sections) {
    updates.set(`change:_${section.dataset.panel}`, () => {
      connection.heard();
      show(section);
    });
    listen(section, (action, value) => {
      if (selectedRange(section)) getSelection().removeAllRanges(); // else it would hold back the answer
      lastUsed = section.dataset.panel;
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
  const ticker = setInterval(() => isInSight(root) && connection.tick(), TICK_MS);

  // The kernel counts the views, so that it computes nothing for a cleared output.
  send("", "shown");
  if (why && !why.hidden) send("why", "open");
  return () => {
    clearInterval(timer);
    clearInterval(ticker);
    document.removeEventListener("selectionchange", onSelection);
    for (const [event, update] of updates) model.off(event, update);
    charts.purge(() => true);
    send("", "gone");
  };
}

export default {render};
