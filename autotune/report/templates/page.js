"use strict";
const dataOf = (page) => JSON.parse(page.getElementById("data").textContent);
let data = dataOf(document);
// The reader's choices are kept in the address, so that they outlive Back and a reload.
const choices = new URLSearchParams(location.hash.slice(1));
const menusOf = (page) => Array.from(page.querySelectorAll("#compare select"));

function choose(name, value) {
  choices.set(name, value);
  history.replaceState(null, "", `#${choices}`);
}

function sort(table) {
  const column = Number(choices.get(table.id)), sign = Math.sign(column), body = table.tBodies[0];
  const heading = table.tHead.rows[0].cells[Math.abs(column) - 1];
  if (!heading) return;
  for (const other of heading.parentElement.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const keyed = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return ["value" in cell.dataset ? parseFloat(cell.dataset.value) : cell.textContent, row];
  });
  // A row with no figure goes last, either way.
  keyed.sort(([a], [b]) => Number.isNaN(a) - Number.isNaN(b) || sign * ((a > b) - (a < b)));
  body.replaceChildren(...keyed.map(([, row]) => row));
}

// Each trial has runs of [kind, the layer after the last, setting]. A row ends wherever either's run does.
function* blockRows(ours, theirs) {
  for (let a = 0, b = 0, first = 0; a < ours.length; ) {
    const [kind, ourStop, our] = ours[a], [, theirStop, their] = theirs[b];
    const stop = Math.min(ourStop, theirStop);
    const layers = stop - first > 1 ? `layers ${first} to ${stop - 1}` : `layer ${first}`;
    yield [kind === "attn" || kind === "mlp" ? `${kind} of ${layers}` : kind, our, their];
    a += ourStop === stop;
    b += theirStop === stop;
    first = ours[a]?.[0] === kind ? stop : 0;
  }
}

function tableRow(tag, texts, marked) {
  const row = document.createElement("tr");
  for (const text of texts) row.appendChild(document.createElement(tag)).textContent = text;
  row.classList.toggle("differs", marked && texts[1] !== texts[2]);
  return row;
}

function chosenTrials(page) {
  return menusOf(page).map((menu, side) => {
    const chosen = choices.get(`side${side}`);
    return Number(/^\d+$/.test(chosen) && data.trials[chosen] ? chosen : menu.dataset.default);
  });
}

function specOf(plot) {
  const { figure, side } = plot.dataset;
  return figure ? data.figures[figure] : data.trials[chosenTrials(plot.ownerDocument)[side]]?.map;
}

function compare(page) {
  const numbers = chosenTrials(page), table = page.getElementById("differences");
  if (!table) return;
  const [a, b] = numbers.map((number) => data.trials[number]);
  const headings = numbers.map((number) => `trial ${number}${data.trials[number].winner ? ", the winner" : ""}`);
  table.tHead.replaceChildren(tableRow("th", ["", ...headings], false));
  [a, b].forEach((trial, side) => table.tHead.rows[0].cells[side + 1].classList.toggle("winner", trial.winner));
  table.tBodies[0].replaceChildren(
    ...Object.keys({ ...a.rows, ...b.rows }).map((name) => tableRow("td", [name, a.rows[name] ?? "-", b.rows[name] ?? "-"], false)),
    ...Array.from(blockRows(a.runs, b.runs), (texts) => tableRow("td", texts, true)),
    ...Object.keys(a.settings).map((name) => tableRow("td", [name, a.settings[name], b.settings[name]], true)),
  );
}

// Fills in what depends on the reader's choices: in this page, or in a newer one that is about to be patched into it.
function arrange(page) {
  for (const table of page.querySelectorAll(".stacks")) {
    const headings = table.tHead.rows[0].cells;
    for (const cell of table.querySelectorAll("td")) cell.dataset.label = headings[cell.cellIndex].textContent;
    if (table.classList.contains("sortable")) sort(table);
  }
  compare(page);
  for (const key of page.querySelectorAll(".key")) key.replaceChildren(...keyEntries(specOf(key.previousElementSibling)));
}

function drawAll() {
  chosenTrials(document).forEach((number, side) => (menusOf(document)[side].value = number));
  return Promise.all(Array.from(document.querySelectorAll(".plot"), (plot) => specOf(plot) && draw(plot, specOf(plot))));
}

document.addEventListener("click", ({ target }) => {
  const heading = target.closest(".sortable th"), table = heading?.closest("table");
  if (!heading) return;
  choose(table.id, (heading.ariaSort === "ascending" ? -1 : 1) * (heading.cellIndex + 1));
  sort(table);
});
document.addEventListener("change", ({ target }) => {
  choose(`side${menusOf(document).indexOf(target)}`, target.value);
  arrange(document);
  drawAll();
});
addEventListener("resize", drawAll);
arrange(document);
drawAll().then(() => document.body.classList.add("drawn"));
