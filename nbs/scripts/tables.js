// On a small screen, a table that does not fit becomes a list of its rows, with each cell under its column's name.

const SMALL_SCREEN = matchMedia("(max-width: 991px)");

function isSqueezed(cell) {
  const isProse = cell.textContent.length > 50;
  return isProse && cell.offsetWidth < 150;
}

function fits(table) {
  const cells = [...table.querySelectorAll("td")];
  return table.offsetWidth <= table.parentElement.clientWidth && !cells.some(isSqueezed);
}

// pandas writes a row's name once for all the rows that share it. In a list, each of them needs it.
function repeatSharedCells(table) {
  for (const cell of [...table.querySelectorAll("tbody [rowspan]")].reverse()) {
    const first = cell.parentElement.rowIndex;
    for (const row of [...table.rows].slice(first + 1, first + cell.rowSpan)) {
      const copy = cell.cloneNode(true);
      copy.removeAttribute("rowspan");
      copy.classList.add("repeated");
      row.prepend(copy);
    }
  }
}

function namesOfColumns(heading) {
  return [...heading.cells].flatMap((cell) => Array(cell.colSpan).fill(cell.textContent));
}

function labelCells(table) {
  if (table.querySelector("[data-label]")) return;
  repeatSharedCells(table);
  const headings = [...(table.tHead?.rows ?? [])].map(namesOfColumns);
  for (const cell of table.querySelectorAll("tbody > tr > *")) {
    const names = headings.map((heading) => heading[cell.cellIndex]);
    cell.dataset.label = names.join(" ").trim();
  }
}

function arrangeTables(within) {
  const tables = [...within.querySelectorAll("main table")];
  for (const table of tables) table.classList.remove("stacked");
  if (!SMALL_SCREEN.matches) return;
  for (const table of tables.filter((table) => !fits(table))) {
    labelCells(table);
    table.classList.add("stacked");
  }
}

// A phone also reports a resize when its address bar slides away, which changes only the height.
let arrangedWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== arrangedWidth) arrangeTables(document);
  arrangedWidth = innerWidth;
});
// A folded table has no width until it is opened.
document.addEventListener("toggle", (event) => arrangeTables(event.target), true);
arrangeTables(document);
