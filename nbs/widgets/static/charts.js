// Charts. The browser often shares its processor with the training, so it draws little and rests in between.

const contentAround = (plot) => plot.closest("[data-panel]")?.content;
const figureOf = (plot) => plot.closest("[data-panel]")?.figures[plot.dataset.plot];
const appearanceOf = ({width, color}) => `${width} ${color}`;

/** `figures`, with the old object for each that is as it was. A progress bar can then move beside a chart at rest. */
function keepUnchanged(old, figures) {
  const isSame = (key) => JSON.stringify(old[key]) === JSON.stringify(figures[key]);
  return Object.fromEntries(Object.keys(figures).map((key) => [key, isSame(key) ? old[key] : figures[key]]));
}

function isInSight(element) {
  const box = element.getBoundingClientRect();
  return !document.hidden && box.width > 0 && box.bottom > -300 && box.top < innerHeight + 300;
}

/** Milliseconds of rest after drawing `plots`: long if a run is going on and there are few cores. */
function restAfter(plots, took) {
  const running = plots.some((plot) => contentAround(plot)?.status.includes("running"));
  const factor = running && navigator.hardwareConcurrency <= 4 ? 80 : 4;
  return Math.min(took * factor, 16000);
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

/** Of the points at a click's step, the one nearest to it. Where curves coincide, the selected run's. */
function clickedPoint(plot, {points, event}) {
  const height = event.clientY - plot.querySelector(".nsewdrag").getBoundingClientRect().top;
  const bonus = (point) => (point.data.meta === plot.figure.selected ? 0.5 : 0);
  const distance = (point) => Math.abs(point.yaxis.l2p(point.y) - height) - bonus(point);
  return points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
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
    const looksWrong = (plot) => plot.appearance !== appearanceOf(measure(plot));
    const isStale = (plot) => looksWrong(plot) || (rested && plot.figure !== figureOf(plot));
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
    // All are measured first: to measure after drawing makes the browser lay out the page again.
    const measures = new Map(plots.filter(figureOf).map((plot) => [plot, measure(plot)]));
    for (const [plot, measured] of measures) {
      plot.figure = figureOf(plot);
      plot.appearance = appearanceOf(measured);
      await paint(Plotly, plot, plot.figure, measured);
      if (this.#drawn.has(plot)) continue;
      this.#drawn.add(plot);
      holdHoverWhilePressed(plot);
      plot.on("plotly_click", (click) => {
        const point = clickedPoint(plot, click);
        if (plot.figure.steps) this.onStepClick(point.data.meta, point.customdata ?? point.x);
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
