// Starts the report. It follows drawing.js in one script, and uses its `paint` and `addTokenTips`.

const figures = JSON.parse(document.getElementById("figures").textContent);

function paintAll() {
  for (const plot of document.querySelectorAll("[data-plot]")) {
    paint(Plotly, plot, figures[plot.dataset.plot]);
  }
}

addEventListener("resize", paintAll);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paintAll);
addTokenTips(document.querySelector("main"));
paintAll();
