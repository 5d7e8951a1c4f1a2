"use strict";
// Draws the figures. One that is drawn again keeps the reader's zoom, and the series that the reader has hidden.
const drawnFrom = new WeakMap();
const MAP_MARGIN_PX = 50, LETTER_PX = 7.5, LINES_IN_A_ROW = 3;

function keepZoom(before, layout) {
  for (const name of ["xaxis", "yaxis", "yaxis2"]) {
    const was = before[name], axis = layout[name];
    if (!axis || axis.fixedrange || was?.autorange !== false || (was.type === "log") !== (axis.type === "log")) continue;
    const scale = name === "xaxis" && layout.meta ? before.meta.x_unit / layout.meta.x_unit : 1;
    axis.range = was.range.map((end) => (axis.type === "log" ? end + Math.log10(scale) : end * scale));
    axis.autorange = false;
  }
}

function keepHidden(before, traces) {
  const visible = new Map(before.map((trace) => [trace.name, trace.visible]));
  for (const trace of traces) trace.visible = visible.get(trace.name) ?? trace.visible;
}

function fitLabels(traces, layout, widthPx) {
  const [left, right] = layout.xaxis.range, layerPx = (widthPx - MAP_MARGIN_PX) / (right - left);
  for (const trace of traces) {
    trace.text = trace.text.map((label, cell) => {
      const lines = label.replace(/<\/?b>/g, "").split("<br>");
      const narrow = lines.some((line) => LETTER_PX * line.length > layerPx * trace.x[cell]);
      return narrow || lines.length > LINES_IN_A_ROW * trace.width[cell] ? trace.meta.short[cell] : label;
    });
  }
}

function draw(element, spec) {
  const source = JSON.stringify([spec, element.clientWidth]);
  if (drawnFrom.get(element) === source) return null;
  drawnFrom.set(element, source);
  const { data: traces, layout } = structuredClone(spec);
  if (element.classList.contains("map")) {
    fitLabels(traces, layout, element.clientWidth);
  } else if (element.layout) {
    keepZoom(element.layout, layout);
    keepHidden(element.data, traces);
  }
  layout.dragmode = matchMedia("(pointer: coarse)").matches ? false : "zoom"; // On a touch screen, a drag must scroll.
  const config = { responsive: true, displaylogo: false, doubleClick: "autosize", modeBarButtons: [["toImage", "autoScale2d"]] };
  if (matchMedia("(max-width: 760px)").matches) {
    config.displayModeBar = false;
    layout.legend.font = { size: 10 }; // So that a legend has room for two columns.
  }
  return Plotly.react(element, traces, layout, config);
}

// A run of a few layers may be too narrow for any label, so the key under a map names every block.
function keyEntries(spec) {
  return spec.data.map(({ name, marker, textfont, meta }) => {
    const [entry, swatch, strategy] = ["li", "span", "b"].map((tag) => document.createElement(tag));
    Object.assign(swatch, { className: "swatch", ariaHidden: "true", textContent: marker.pattern.shape.repeat(3) });
    Object.assign(swatch.style, { backgroundColor: marker.color, color: textfont.color });
    strategy.textContent = name;
    entry.append(swatch, strategy, `: ${meta.places}`);
    return entry;
  });
}
