// Draws a stored plotly figure. In a narrow column, its charts go one below the other.

const NARROW = 700; // pixels, as are the heights
const CHART_HEIGHT = 190;
const AXIS_HEIGHT = 70;
const LEGEND_LINE = 22;

function legendLines({ data, layout }) {
  const listed = data.filter((trace) => trace.showlegend !== false).length;
  const shown = layout.showlegend ?? listed > 1;
  return shown ? listed : 0;
}

function placed(axis, domain) {
  return { ...axis, domain, title: { ...axis?.title, standoff: 6 } };
}

// One column of charts, under the legend. The title is left to the page, which can wrap it.
function stacked(figure) {
  const layout = structuredClone(figure.layout);
  const charts = Object.keys({ xaxis: {}, ...layout }).filter((key) => key.startsWith("xaxis"));
  const area = charts.length * (CHART_HEIGHT + AXIS_HEIGHT) - AXIS_HEIGHT;
  charts.forEach((name, index) => {
    const top = 1 - (index * (CHART_HEIGHT + AXIS_HEIGHT)) / area;
    const bottom = Math.max(0, top - CHART_HEIGHT / area);
    const partner = name.replace("x", "y");
    layout[name] = placed(layout[name], [0, 1]);
    layout[partner] = placed(layout[partner], [bottom, top]);
  });
  const head = 20 + LEGEND_LINE * legendLines(figure);
  layout.margin = { l: 55, r: 10, t: head, b: AXIS_HEIGHT };
  layout.height = head + area + AXIS_HEIGHT;
  layout.legend = { x: 0, y: 1, yanchor: "bottom", tracegroupgap: 0 };
  layout.font = { ...layout.font, size: 12 };
  layout.dragmode = false; // so that a finger scrolls the page
  delete layout.title;
  return layout;
}

function drawPlot(id, figure) {
  const plot = document.getElementById(id);
  const caption = document.createElement("p");
  caption.className = "plot-caption";
  caption.textContent = figure.layout.title?.text ?? "";
  plot.before(caption);

  let drawnWidth = 0;
  function draw() {
    const width = plot.clientWidth;
    if (width === drawnWidth) return;
    drawnWidth = width;
    const narrow = width < NARROW;
    const layout = narrow ? stacked(figure) : structuredClone(figure.layout);
    caption.hidden = !narrow;
    Plotly.react(plot, figure.data, { ...layout, width }, { displayModeBar: narrow ? false : "hover" });
  }
  draw();
  new ResizeObserver(() => requestAnimationFrame(draw)).observe(plot);
}
