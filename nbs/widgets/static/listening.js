// Listening for clicks and keys.

const SCROLL_KEYS = {ArrowDown: 60, ArrowUp: -60, PageDown: 240, PageUp: -240};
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

  section.addEventListener("click", ({target, detail}) => {
    const button = target.closest("button[data-action]");
    if (!button) return;
    if ("keys" in section.dataset) section.focus({preventScroll: true});
    const isSlip = "guard" in button.dataset && (detail > 1 || button.guardTimer);
    if (isSlip) return;
    button.setAttribute("aria-busy", "true"); // seen before the kernel has heard of the click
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
    if (key === "Enter" && event.shiftKey && target.type === "textarea") {
      document.execCommand("insertText", false, "\n"); // JupyterLab takes this key's own effect away
    } else if (key === "Enter" && isTextBox(target)) {
      if (target.edited) commit(target);
      if (target.dataset.enter) send(target.dataset.enter, "");
    } else if (!("keys" in section.dataset) || isTextBox(target)) {
      return;
    } else if (key in SCROLL_KEYS) {
      section.querySelector(".odpo-cards")?.scrollBy(0, SCROLL_KEYS[key]);
    } else {
      const button = section.querySelector(`[data-key~="${CSS.escape(key.toLowerCase())}"]`);
      if (!button) return;
      if (!event.repeat) button.click(); // a key held down counts once
    }
    event.preventDefault();
    event.stopPropagation();
  });
}
