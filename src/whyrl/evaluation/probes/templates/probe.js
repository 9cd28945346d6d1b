// Draws the probe's charts. Plotly is given numbers and our own labels; the models' text is all in the HTML.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const series = (index) => colour(`run-${index % 8}`);
const title = (text) => ({ title: { text, standoff: 6 } });
const rule = (ends) => ({ type: "line", layer: "below", line: { color: colour("quiet"), width: 1, dash: "dot" }, ...ends });
const level = (y) => rule({ xref: "paper", x0: 0, x1: 1, y0: y, y1: y });
const curve = (x, y, color) => ({ x, y, mode: "lines+markers", line: { color, width: 2 }, marker: { size: 5 }, hoverinfo: "x+y" });

function banded(x, estimates, color) {
  const edge = (end) => ({ x, y: estimates.map((each) => each[end]), mode: "lines", line: { width: 0 }, hoverinfo: "skip" });
  const fillcolor = `rgba(${[1, 3, 5].map((at) => parseInt(color.slice(at, at + 2), 16)).join(", ")}, 0.16)`;
  return [edge("low"), { ...edge("high"), fill: "tonexty", fillcolor }, curve(x, estimates.map((each) => each.mean), color)];
}

function byTries(names, colours, more) {
  const points = data.pass_at_k.curve;
  const ks = points.map((point) => point.k);
  const traces = names.flatMap((name, index) => banded(ks, points.map((point) => point[name]), colours[index]));
  return { traces, x: { ...title("k"), type: "log", tickvals: ks }, ...more };
}

function layerAxis(layers) {
  return { ...title("layer"), tickformat: "d", ...(Math.max(...layers) < 8 ? { dtick: 1 } : {}) };
}

function weightsByLayer(measure, y) {
  const groups = Object.values(data.weights.layers);
  const traces = groups.map((layers, index) => curve(Object.keys(layers).map(Number), Object.values(layers).map((each) => each[measure]), series(index)));
  return { traces, x: layerAxis(traces.flatMap((trace) => trace.x)), y: { ...y, rangemode: "tozero" } };
}

function driftByLayer(names) {
  const layers = data.drift.layers.map((_, index) => index);
  const traces = names.flatMap((name, index) => banded(layers, data.drift.layers.map((layer) => layer[name]), series(index)));
  // For a small shift the two curves coincide, and the second must not hide the first.
  if (names.length > 1) Object.assign(traces.at(-1), { mode: "lines", line: { color: series(1), width: 2, dash: "2px,3px" } });
  return { traces, x: layerAxis(layers), y: { tickformat: ".2~%", rangemode: "tozero" }, shapes: [level(0)] };
}

const charts = {
  curves: () => byTries(["base", "trained"], [series(0), series(1)], { y: { range: [-0.03, 1.03] } }),
  difference: () => byTries(["change"], [series(2)], { y: { rangemode: "tozero" }, shapes: [level(0)] }),
  problems: () => {
    const fractions = (side) => data.pass_at_k.problems.map((each) => each[side][0] / each[side][1]);
    const marker = { color: series(2), size: 8, opacity: 0.45 };
    const range = [-0.05, 1.05];
    return {
      traces: [{ x: fractions("base"), y: fractions("trained"), mode: "markers", marker, hoverinfo: "x+y" }],
      x: { ...title("base"), range },
      y: { ...title("trained"), range },
      shapes: [rule({ x0: 0, y0: 0, x1: 1, y1: 1 })],
    };
  },
  deciles: () => {
    const fractions = data.forks.deciles;
    const reach = (end) => fractions.map((each) => (each[end] === null ? 0 : Math.abs(each[end] - each.mean)));
    const error_y = { type: "data", symmetric: false, array: reach("high"), arrayminus: reach("low"), color: colour("ink"), thickness: 1, width: 3 };
    const bars = { type: "bar", x: fractions.map((_, index) => index + 1), y: fractions.map((each) => each.mean), marker: { color: series(2) }, error_y, hoverinfo: "x+y" };
    return { traces: [bars], x: { ...title("entropy decile, from the lowest to the forks"), dtick: 1 }, y: { tickformat: ".0%", rangemode: "tozero" }, shapes: [level(0.1)] };
  },
  relative: () => weightsByLayer("relative_l2", {}),
  moved: () => weightsByLayer("moved", { tickformat: ".3~%" }),
  signed: () => driftByLayer(["signed", "norm"]),
  distance: () => driftByLayer(["distance"]),
};

function draw(plot) {
  const { traces, x, y, shapes = [] } = charts[plot.dataset.chart]();
  const axis = { gridcolor: colour("line"), zeroline: false, fixedrange: true, automargin: true, exponentformat: "e", minexponent: 4 };
  const layout = {
    margin: { l: 46, r: 8, t: 10, b: 36 },
    font: { family: getComputedStyle(plot).fontFamily, size: 11, color: colour("quiet") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    dragmode: false,
    xaxis: { ...axis, showgrid: false, ...x },
    yaxis: { ...axis, nticks: 6, ticklabelstandoff: 4, ...y },
    shapes,
  };
  Plotly.react(plot, traces, layout, { displayModeBar: false, responsive: true });
}

const drawAll = () => document.querySelectorAll(".plot").forEach(draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
drawAll();
