// What keeps the open page from being read in this window, as a list of sentences.
() => {
  const width = document.documentElement.clientWidth;
  const all = (selector) => [...document.querySelectorAll(selector)].filter((element) => element.checkVisibility());
  const box = (element) => element.getBoundingClientRect();
  const start = (element) => element.textContent.trim().slice(0, 40);
  const faults = [];

  if (document.documentElement.scrollWidth > width) {
    faults.push(`The page is ${document.documentElement.scrollWidth} px wide.`);
  }
  for (const chart of all(".plot .nsewdrag")) {
    if (box(chart).width < 220) faults.push(`A chart is ${Math.round(box(chart).width)} px wide.`);
  }
  for (const label of all(".plot svg text")) {
    const plot = box(label.closest(".plot"));
    const inside = box(label).left >= plot.left - 1 && box(label).right <= plot.right + 1;
    if (label.textContent && !inside) faults.push(`A plot cuts off "${start(label)}".`);
  }
  for (const table of all("main table")) {
    const cells = [...table.querySelectorAll("tbody :is(td, th)")];
    const cut = cells.find((cell) => box(cell).left + cell.scrollWidth > width);
    if (cut) faults.push(`A table cuts off "${start(cut)}".`);
  }
  for (const code of all("main pre.sourceCode")) {
    if (code.scrollWidth > code.clientWidth + 1) faults.push(`A block of code cuts off a line of "${start(code)}".`);
  }
  return faults;
};
