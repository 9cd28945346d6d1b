// Draws the charts and links their step axes. Plotly is given numbers only; all text from the log is in the HTML.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const figures = [...document.querySelectorAll("figure[data-chart]")];
const [fromInput, toInput] = ["from", "to"].map((id) => document.getElementById(id));
const several = data.lastGood.length > 1;
const config = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false, showAxisDragHandles: false };
const hiddenRuns = new Set();
let zoom = null; // [first step, last step], or null for all of them

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const runColour = (run) => colour(`run-${run % 8}`);
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
const curvesOf = (figure) => data.charts[figure.dataset.chart].filter((curve) => !hiddenRuns.has(curve.run));

// A cross at the top of the chart for each value that is not finite.
function crosses(path, color, opacity) {
  const faults = path.steps.filter((_, i) => path.values[i] === null);
  const marker = { symbol: "x-thin", size: 6, line: { width: 1.5, color } };
  return { x: faults, y: faults.map(() => 0.97), yaxis: "y2", mode: "markers", marker, opacity };
}

function abandonedTraces(curve) {
  const color = several ? runColour(curve.run) : colour("critical");
  return curve.abandoned.flatMap((path) => [
    { x: path.steps, y: path.values, mode: "lines", opacity: 0.45, line: { color, width: 1.4, dash: "3px,2px" } },
    crosses(path, color, 0.45),
  ]);
}

function traces(curve) {
  const color = runColour(curve.run);
  const raw = { x: curve.steps, y: curve.values, mode: "lines+markers", line: { color, width: 1.6 }, marker: { size: 5 } };
  if (curve.interval) {
    const arrayminus = curve.interval.map(([low], i) => curve.values[i] - low);
    const array = curve.interval.map(([, high], i) => high - curve.values[i]);
    raw.error_y = { type: "data", symmetric: false, array, arrayminus, color, thickness: 1, width: 2 };
  }
  const faults = crosses(curve, several ? color : colour("critical"), 1);
  if (!curve.smooth) return [raw, faults];
  return [
    { ...raw, mode: "lines", opacity: several ? 0.22 : 0.35, line: { color, width: 1 } },
    { x: curve.smooth.steps, y: curve.smooth.values, mode: "lines", line: { color, width: 2 } },
    faults,
  ];
}

function shapes(curve) {
  const rule = (step, tone, dash, width) => {
    const line = { color: several ? runColour(curve.run) : colour(tone), dash, width };
    return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line, layer: "between", opacity: several ? 0.6 : 1 };
  };
  const lastGood = data.lastGood[curve.run];
  return [
    ...data.restarts[curve.run].map((step) => rule(step, "quiet", "4px,3px", 1)),
    ...data.rollbacks[curve.run].map((step) => rule(step, "good", "solid", 1)),
    ...(lastGood === null ? [] : [rule(lastGood, "good", "2px,2px", 1.5)]),
    ...curve.onsets.map((onset) => rule(onset.step, onset.severity, "solid", 1.5)),
  ];
}

function stepRange() {
  const [first, last] = zoom ?? data.span;
  const margin = zoom ? 0 : Math.max(0.5, (last - first) / 50);
  return [first - margin, last + margin];
}

// Plotly would fit the axis to the whole curve, and a spike outside the zoom would then flatten what is inside.
function valueRange(curves, log) {
  const [first, last] = stepRange();
  const inView = (curve) => (curve.interval ?? curve.values).filter((_, i) => curve.steps[i] >= first && curve.steps[i] <= last);
  const values = curves.flatMap((curve) => [curve, ...curve.abandoned]).flatMap(inView).flat().filter((value) => value !== null && (!log || value > 0));
  if (!values.length) return { autorange: true };
  const heights = log ? values.map(Math.log10) : values;
  const [low, high] = [Math.min, Math.max].map((pick) => heights.reduce((a, b) => pick(a, b)));
  const margin = (high - low) / 12 || Math.abs(high) / 10 || 1;
  return { range: [low - margin, high + margin] };
}

const plainAxis = () => ({ gridcolor: colour("line"), zeroline: false, exponentformat: "e", minexponent: 4 });

// What every chart shares, the heat maps too.
function frame(figure) {
  const [first, last] = stepRange();
  return {
    margin: { l: 46, r: 8, t: 10, b: 22 },
    font: { family: getComputedStyle(figure).fontFamily, size: 11, color: colour("quiet") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    showlegend: false,
    hovermode: false,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger must still scroll the page
    xaxis: { ...plainAxis(), range: [first, last], showgrid: false, tickformat: ",d", ...(last - first < 7 ? { dtick: 1 } : { nticks: 7 }) },
  };
}

function layout(figure, curves) {
  const log = isPressed(figure.querySelector(".log"));
  return {
    ...frame(figure),
    yaxis: { ...plainAxis(), ...valueRange(curves, log), type: log ? "log" : "linear", fixedrange: true, nticks: 5, ticklabelstandoff: 4, automargin: true },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: curves.flatMap(shapes),
  };
}

function draw(figure) {
  if (figure.closest("details:not([open])")) return;
  const plot = figure.querySelector(".plot");
  const isNew = !plot.data;
  const curves = curvesOf(figure);
  Plotly.react(plot, [...curves.flatMap(abandonedTraces), ...curves.flatMap(traces)], layout(figure, curves), config);
  if (isNew) link(plot);
}

function link(plot) {
  plot.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change) zoomTo(change["xaxis.range[0]"], change["xaxis.range[1]"]);
  });
  plot.on("plotly_doubleclick", () => zoomTo());
  plot.addEventListener("pointermove", (event) => showValues(stepUnder(plot, event)));
  plot.addEventListener("pointerleave", () => showValues(null));
}

function zoomTo(first, last) {
  zoom = first < last ? [Math.floor(first), Math.ceil(last)] : null;
  [fromInput.value, toInput.value] = zoom ?? data.span;
  figures.forEach(draw);
  dispatchEvent(new Event("zoom"));
}

function stepUnder(plot, event) {
  const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const [first, last] = stepRange();
  return first + ((event.clientX - area.left) / area.width) * (last - first);
}

// Under every chart at once: its logged value nearest to `step`.
function showValues(step) {
  for (const figure of figures) {
    const readings = step === null ? [] : curvesOf(figure).map((curve) => reading(curve, step));
    figure.querySelector(".readout").replaceChildren(...readings);
  }
}

function reading(curve, step) {
  const distance = (i) => Math.abs(curve.steps[i] - step);
  const nearest = curve.steps.reduce((best, _, i) => (distance(i) < distance(best) ? i : best), 0);
  const value = curve.values[nearest];
  const span = document.createElement("span");
  span.style.color = runColour(curve.run);
  span.textContent = `${several ? "" : "step "}${curve.steps[nearest]}: ${value === null ? "not finite" : +value.toPrecision(4)}`;
  return span;
}

function onClick(selector, act) {
  for (const button of document.querySelectorAll(selector)) button.addEventListener("click", () => act(button));
}

onClick("[aria-pressed]", (button) => button.setAttribute("aria-pressed", !isPressed(button)));
onClick(".log", (button) => draw(button.closest("figure")));
onClick("#reset", () => zoomTo());
onClick(".toggle", (button) => {
  hiddenRuns[isPressed(button) ? "delete" : "add"](+button.dataset.run);
  figures.forEach(draw);
});
onClick(".goto", (button) => {
  const [first, last] = data.span;
  const [step, reach] = [+button.dataset.step, Math.min(100, Math.max(10, (last - first) / 10))];
  zoomTo(Math.max(first, step - reach), Math.min(last, step + reach));
  document.getElementById("signals").scrollIntoView({ behavior: "smooth" });
});
for (const input of [fromInput, toInput]) {
  input.addEventListener("change", () => zoomTo(fromInput.valueAsNumber, toInput.valueAsNumber));
}
document.getElementById("more")?.addEventListener("toggle", () => figures.forEach(draw));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => figures.forEach(draw));
zoomTo();
