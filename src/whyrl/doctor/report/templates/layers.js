// The routers' heat maps. They share the frame and the zoom of charts.js.
"use strict";

const chosenIn = (section) => section.querySelector("input:checked");
const gridOf = (section) => data.heatMaps[section.dataset.run][chosenIn(section).value];

function drawLayers(section) {
  const [plot, grid] = [section.querySelector(".heat"), gridOf(section)];
  const colorbar = { thickness: 10, outlinewidth: 0, xpad: 6, ypad: 0, exponentformat: "e" };
  const cells = { type: "heatmap", x: grid.edges, z: grid.values, colorscale: "Viridis", colorbar };
  // Rows are counted, then labelled: a model may have dense layers between those with a router.
  const tickvals = [...grid.layers.keys()].filter((row) => row % Math.ceil(grid.layers.length / 16) === 0);
  const ticktext = tickvals.map((row) => grid.layers[row]);
  const range = [-0.5, grid.layers.length - 0.5];
  const yaxis = { ...plainAxis(), title: { text: "layer" }, range, tickvals, ticktext, ticklabelstandoff: 4, showgrid: false, fixedrange: true };
  section.querySelector(".meaning").textContent = chosenIn(section).dataset.meaning;
  if (!section.closest("[hidden]")) drawPlot(plot, [cells], { ...frame(section), yaxis });
}

function showCell(plot, row, column) {
  const section = plot.closest(".layers");
  const grid = gridOf(section);
  const value = grid.values[row]?.[column];
  const [first, last] = [grid.edges[column] + 0.5, grid.edges[column + 1] - 0.5];
  const steps = first < last ? `steps ${first}-${last}` : `step ${first}`;
  plot.cell = value === undefined ? undefined : [row, column];
  section.querySelector(".readout").textContent = plot.cell ? `layer ${grid.layers[row]}, ${steps}: ${value ?? "no finite value"}` : "";
}

function showCellUnder(plot, event) {
  const [grid, step] = [gridOf(plot.closest(".layers")), stepUnder(plot, event)];
  const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const row = Math.floor(((area.bottom - event.clientY) / area.height) * grid.layers.length);
  showCell(plot, row, grid.edges.findLastIndex((edge) => edge <= step));
}

function showCellByKey(plot, event) {
  const { values } = gridOf(plot.closest(".layers"));
  const [row, column] = plot.cell ?? [0, values[0].length];
  const moved = [moveByKey({ ArrowDown: "ArrowLeft", ArrowUp: "ArrowRight" }[event.key], row, values.length), moveByKey(event.key, column, values[0].length)];
  if (moved.every((index) => index === undefined)) return;
  event.preventDefault();
  showCell(plot, moved[0] ?? row, moved[1] ?? Math.min(column, values[0].length - 1));
}

for (const type of ["pointermove", "pointerdown"]) on(type, ".heat.js-plotly-plot", showCellUnder);
on("pointerleave", ".heat", (plot, event) => event.target === plot && event.pointerType === "mouse" && showCell(plot));
on("keydown", ".heat", showCellByKey);
on("change", ".layers", drawLayers);
addEventListener("render", () => all(".layers").forEach(drawLayers));
