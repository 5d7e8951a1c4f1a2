"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
// The reader's choices are kept in the address, so that they outlive Back, and a live page's next load.
const choices = new URLSearchParams(location.hash.slice(1));
const menus = Array.from(document.querySelectorAll("#compare select"));

function choose(name, value) {
  choices.set(name, value);
  history.replaceState(null, "", `#${choices}`);
}

function draw(element, spec) {
  // On a touch screen, a drag must scroll the page.
  const layout = { ...structuredClone(spec.layout), dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom" };
  const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };
  if (matchMedia("(max-width: 760px)").matches) config.displayModeBar = false;
  return Plotly.react(element, spec.data, layout, config);
}

function sortBy(heading, sign) {
  const body = heading.closest("table").tBodies[0];
  choose(heading.closest("table").id, sign * (heading.cellIndex + 1));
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
  const [a, b] = menus.map((menu) => data.trials[menu.value]);
  const table = document.getElementById("differences");
  const names = Object.keys({ ...a.rows, ...b.rows });
  table.tHead.replaceChildren(tableRow("th", ["", ...menus.map((menu) => `trial ${menu.value}`)], false));
  table.tBodies[0].replaceChildren(
    ...Array.from(blockRows(a.runs, b.runs), (texts) => tableRow("td", texts, true)),
    ...Object.keys(a.settings).map((name) => tableRow("td", [name, a.settings[name], b.settings[name]], true)),
    ...names.map((name) => tableRow("td", [name, a.rows[name] ?? "-", b.rows[name] ?? "-"], false)),
  );
  return menus.map((menu) => draw(menu.nextElementSibling, data.trials[menu.value].map));
}

async function follow() {
  let wait = 2000;
  try {
    const started = performance.now();
    const stamp = await (await fetch("/stamp")).text();
    wait = Math.max(wait, 20 * (performance.now() - started)); // The server shares its processors with the trials.
    const reading = document.querySelector("details[open]") || String(getSelection());
    if (stamp !== data.live && !reading && !document.hidden) return location.reload();
  } catch {
    document.getElementById("live").textContent = "Its server does not answer, so this page may be out of date.";
  }
  setTimeout(follow, wait);
}

for (const table of document.querySelectorAll(".stacks")) {
  const headings = Array.from(table.tHead.rows[0].cells);
  for (const cell of table.querySelectorAll("td")) cell.dataset.label = headings[cell.cellIndex].textContent;
  if (!table.classList.contains("sortable")) continue;
  for (const each of headings) each.addEventListener("click", () => sortBy(each, each.ariaSort === "ascending" ? -1 : 1));
  const column = Number(choices.get(table.id));
  if (headings[Math.abs(column) - 1]) sortBy(headings[Math.abs(column) - 1], Math.sign(column));
}
const drawing = Array.from(document.querySelectorAll("[data-figure]"), (e) => draw(e, data.figures[e.dataset.figure]));
menus.forEach((menu, side) => {
  if (/^\d+$/.test(choices.get(`side${side}`)) && data.trials[choices.get(`side${side}`)]) menu.value = choices.get(`side${side}`);
  menu.addEventListener("change", () => {
    choose(`side${side}`, menu.value);
    compare();
  });
});
if (menus.length) drawing.push(...compare());
Promise.all(drawing).then(() => document.body.classList.add("drawn"));
if (data.live) setTimeout(follow, 2000);
