"use strict";
const data = JSON.parse(document.getElementById("data").textContent);

function draw(element, spec) {
  // On a touch screen, a drag must scroll the page.
  const layout = { ...structuredClone(spec.layout), dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom" };
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
  return Plotly.react(element, spec.data, layout, config);
}

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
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

function compare() {
  const menus = Array.from(document.querySelectorAll("#compare select"));
  const [a, b] = menus.map((menu) => data.trials[menu.value]);
  const table = document.getElementById("differences");
  const names = Object.keys({ ...a.rows, ...b.rows });
  table.tHead.replaceChildren(tableRow("th", ["", ...menus.map((menu) => `trial ${menu.value}`)], false));
  table.tBodies[0].replaceChildren(
    ...Array.from(blockRows(a.runs, b.runs), (texts) => tableRow("td", texts, true)),
    ...names.map((name) => tableRow("td", [name, a.rows[name] ?? "-", b.rows[name] ?? "-"], false)),
  );
  return menus.map((menu) => draw(menu.nextElementSibling, data.trials[menu.value].map));
}

for (const heading of document.querySelectorAll(".sortable th")) heading.addEventListener("click", () => sortBy(heading));
const drawing = Array.from(document.querySelectorAll("[data-figure]"), (e) => draw(e, data.figures[e.dataset.figure]));
if (document.getElementById("compare")) {
  document.getElementById("compare").addEventListener("change", compare);
  drawing.push(...compare());
}
Promise.all(drawing).then(() => document.body.classList.add("drawn"));
