// Drawing a figure, and the label of a token. The report uses these too.

/** What a figure takes from its element, so that it fits and follows the theme. */
function measure(plot) {
  const {color, fontFamily: family} = getComputedStyle(plot);
  return {width: plot.clientWidth, height: plot.clientHeight, color, family};
}

function paint(Plotly, plot, figure, {width, height, color, family} = measure(plot)) {
  const {data, layout} = JSON.parse(JSON.stringify(figure)); // plotly writes into what it is given
  layout.width = width;
  layout.height = height;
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
