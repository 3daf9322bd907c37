// The line to the kernel. Not every notebook lets a background thread push, and none says when a kernel has gone.

const TICK_MS = 500;
const TICKS_TO_ASK = 2;
const TICKS_TO_AWAIT_A_PUSH = 7; // every question makes the notebook repaint, which takes time from training
const TICKS_TO_GIVE_UP = 12; // ticks and not seconds: a page that has hung has not listened either
const TICKS_TO_ASK_AGAIN = 20; // a busy kernel answers every question in the end, so they must not pile up

/** Owns the count of ticks since the kernel was last heard. */
class Connection {
  #silence = 0;
  #patience = TICKS_TO_ASK;

  /** `onChange` is told whether the kernel is lost. */
  constructor(model, panels, onChange) {
    this.model = model;
    this.panels = panels;
    this.onChange = onChange;
  }

  send(panel, action, value = "") {
    try {
      this.model.send({panel, action, value: String(value)});
    } catch {
      // The kernel has gone, which its silence will show.
    }
  }

  heard() {
    if (this.#silence >= TICKS_TO_GIVE_UP) this.onChange(false);
    this.#silence = 0;
  }

  /** One that came unasked shows that pushes arrive. */
  signOfLife({unasked}) {
    this.#patience = unasked ? TICKS_TO_AWAIT_A_PUSH : TICKS_TO_ASK;
    this.heard();
  }

  tick() {
    this.#silence += 1;
    if (this.#silence === TICKS_TO_GIVE_UP) this.onChange(true);
    if (this.#silence % TICKS_TO_ASK_AGAIN !== this.#patience) return;
    this.send("", "poll", this.panels.map((panel) => this.model.get(`_${panel}`).serial).join(" "));
  }
}

/** Says above the panels that they are out of date, and in place of the run's status. */
function showLoss(root) {
  const notice = document.createElement("div");
  notice.className = "odpo-alert odpo-error odpo-lost";
  notice.setAttribute("role", "alert");
  notice.textContent = "Disconnected: the kernel does not answer, and this is what it last showed. "
    + "If it is only busy, wait. If it was restarted, run the cell again.";
  root.prepend(notice);
  for (const status of root.querySelectorAll("[role=status]")) {
    status.textContent = "disconnected";
    status.dataset.status = "dead";
  }
}
