// The routers' heat maps. They share the frame and the zoom of charts.js.
"use strict";

const chosenIn = (section) => section.querySelector("input:checked");
const gridOf = (section) => data.heatMaps[section.dataset.run][chosenIn(section).value];

function drawLayers(section) {
  const [plot, grid] = [section.querySelector(".heat"), gridOf(section)];
  const isNew = !plot.data;
  const colorbar = { thickness: 10, outlinewidth: 0, xpad: 6, ypad: 0, exponentformat: "e" };
  const cells = { type: "heatmap", x: grid.edges, z: grid.values, colorscale: "Viridis", colorbar };
  // Rows are counted, then labelled: a model may have dense layers between those with a router.
  const tickvals = [...grid.layers.keys()].filter((row) => row % Math.ceil(grid.layers.length / 16) === 0);
  const ticktext = tickvals.map((row) => grid.layers[row]);
  const range = [-0.5, grid.layers.length - 0.5];
  const yaxis = { ...plainAxis(), title: { text: "layer" }, range, tickvals, ticktext, ticklabelstandoff: 4, showgrid: false, fixedrange: true };
  section.querySelector(".meaning").textContent = chosenIn(section).dataset.meaning;
  Plotly.react(plot, [cells], { ...frame(section), yaxis }, config);
  if (!isNew) return;
  link(plot);
  plot.addEventListener("pointermove", (event) => (section.querySelector(".readout").textContent = cellUnder(section, plot, event)));
  plot.addEventListener("pointerleave", () => (section.querySelector(".readout").textContent = ""));
}

function cellUnder(section, plot, event) {
  const [grid, step] = [gridOf(section), stepUnder(plot, event)];
  const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const row = Math.floor(((area.bottom - event.clientY) / area.height) * grid.layers.length);
  const column = grid.edges.findLastIndex((edge) => edge <= step);
  const value = grid.values[row]?.[column];
  if (value === undefined) return "";
  const [first, last] = [grid.edges[column] + 0.5, grid.edges[column + 1] - 0.5];
  return `layer ${grid.layers[row]}, ${first < last ? `steps ${first}-${last}` : `step ${first}`}: ${value ?? "no finite value"}`;
}

for (const section of document.querySelectorAll(".layers")) {
  const redraw = () => drawLayers(section);
  section.addEventListener("change", redraw);
  addEventListener("zoom", redraw);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
  redraw();
}
