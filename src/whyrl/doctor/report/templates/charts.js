// Draws the charts and links their step axes. Plotly is given numbers only; all text from the log is in the HTML.
"use strict";

let data = JSON.parse(document.getElementById("data").textContent);
const config = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false, showAxisDragHandles: false };
const SMOOTHING_WINDOWS = 15; // A zoom that holds fewer windows than this draws no smoothed line, which would blur a cliff.
// What the reader has chosen. It outlives new data. An end of `zoom` that is null follows the run.
const choices = { zoom: [null, null], hiddenRuns: [], logAxes: {} };
let cursor = null; // the step whose values are shown

const all = (selector) => [...document.querySelectorAll(selector)];
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const runColour = (run) => colour(`run-${run % 8}`);
const isOverlay = () => data.names.length > 1;
const isZoomed = () => choices.zoom.some((end) => end !== null);
const isLog = (figure) => choices.logAxes[figure.dataset.key] ?? "log" in figure.dataset;
const isHidden = (run) => choices.hiddenRuns.includes(data.names[run]);
const curvesOf = (figure) => data.charts[figure.dataset.chart].filter((curve) => !isHidden(curve.run));
const shownSteps = () => choices.zoom.map((end, side) => end ?? data.span[side]);
// This names a section or a folded part in a way that outlasts a change in its figures.
const headingOf = (node) => node.querySelector?.(":scope > :is(summary, h2)")?.textContent.replace(/\d/g, "");

// Calls `act` with the element that matches `selector`, also for one that a live page adds later.
function on(type, selector, act) {
  const listen = (event) => {
    const element = event.target.closest?.(selector);
    if (element) act(element, event);
  };
  document.addEventListener(type, listen, true);
}

// Without a zoom, only a chart that has a forecast reaches past the last step.
function stepRange(figure) {
  const ahead = isZoomed() || !figure.dataset.chart ? [] : curvesOf(figure).map((curve) => curve.forecast?.last ?? -Infinity);
  const [first, last] = [shownSteps()[0], Math.max(shownSteps()[1], ...ahead)];
  const margin = isZoomed() ? 0 : Math.max(0.5, (last - first) / 50);
  return [first - margin, Math.max(last + margin, first + 0.5)];
}

// Plotly would fit the axis to the whole curve, and a spike outside the zoom would then flatten what is inside.
function valuesInView(figure) {
  const [curves, [first, last]] = [curvesOf(figure), stepRange(figure)];
  const inView = (path) => (path.interval ?? path.values).filter((_, i) => path.steps[i] >= first && path.steps[i] <= last);
  const forecasts = curves.map((curve) => curve.forecast).filter((each) => each && each.first <= last && each.last >= first);
  const logged = curves.flatMap((curve) => [curve, ...curve.abandoned]).flatMap(inView).flat();
  return [...logged, ...forecasts.flatMap((each) => [each.low, each.high])].filter((value) => value !== null);
}

function paddedRange(heights) {
  if (!heights.length) return { autorange: true };
  const [low, high] = [Math.min, Math.max].map((pick) => heights.reduce((a, b) => pick(a, b)));
  const margin = (high - low) / 12 || Math.abs(high) / 10 || 1;
  return { range: [low - margin, high + margin] };
}

// Returns the value axis, and `place`, which gives a value's position on it.
function valueAxis(values, log) {
  const place = (value) => value;
  const sizes = values.filter(Boolean).map(Math.abs).sort((a, b) => a - b);
  if (!log || !sizes.length) return { place, axis: { type: "linear", ...paddedRange(values) } };
  if (values.every((value) => value > 0)) return { place, axis: { type: "log", ...paddedRange(values.map(Math.log10)) } };
  return symmetricLogAxis(values, Math.floor(Math.log10(sizes[Math.floor(sizes.length / 10)])), Math.log10(sizes.at(-1)));
}

// A logarithmic axis has no room for zero or negative values. This one is linear around zero, and logarithmic beyond.
function symmetricLogAxis(values, lowestPower, highestPower) {
  const place = (value) => (value === null ? null : Math.asinh(value / 10 ** lowestPower));
  const stride = Math.ceil((highestPower - lowestPower + 1) / 4);
  const powers = Array.from({ length: 5 }, (_, i) => +`1e${lowestPower + i * stride}`);
  const ticks = [0, ...powers, ...powers.map((power) => -power)];
  const ticktext = ticks.map((tick) => (tick === 0 || Math.abs(Math.log10(Math.abs(tick))) < 4 ? `${tick}` : tick.toExponential()));
  const fitted = paddedRange([0, ...values.map(place)]);
  return { place, axis: { type: "linear", ...fitted, tickvals: ticks.map(place), ticktext } };
}

// A cross at the top of the chart for each value that is not finite.
function crosses(path, color, opacity) {
  const faults = path.steps.filter((_, i) => path.values[i] === null);
  const marker = { symbol: "x-thin", size: 6, line: { width: 1.5, color } };
  return { x: faults, y: faults.map(() => 0.97), yaxis: "y2", mode: "markers", marker, opacity };
}

function abandonedTraces(curve, place) {
  const color = isOverlay() ? runColour(curve.run) : colour("critical");
  return curve.abandoned.flatMap((path) => [
    { x: path.steps, y: path.values.map(place), mode: "lines", opacity: 0.45, line: { color, width: 1.4, dash: "3px,2px" } },
    crosses(path, color, 0.45),
  ]);
}

// The interval is for the mean over its steps, so it is a box with the median across it.
function forecastTraces({ forecast, run }, place) {
  if (!forecast) return [];
  const { first, last, low, median, high } = forecast;
  const color = runColour(run);
  const box = { x: [first, last, last, first, first], y: [low, low, high, high, low].map(place), fill: "toself", fillcolor: color };
  return [
    { ...box, name: "forecast", mode: "lines", opacity: 0.25, line: { color, width: 2 } },
    { x: [first, last], y: [median, median].map(place), mode: "lines", line: { color, width: 2, dash: "3px,2px" } },
  ];
}

function traces(curve, place) {
  const color = runColour(curve.run);
  const [first, last] = shownSteps();
  const y = curve.values.map(place);
  const isSparse = curve.steps.filter((step) => step >= first && step <= last).length < 50;
  const raw = { x: curve.steps, y, mode: isSparse ? "lines+markers" : "lines", line: { color, width: 1.6 }, marker: { size: 5 } };
  if (curve.interval) {
    const arrayminus = curve.interval.map(([low], i) => y[i] - place(low));
    const array = curve.interval.map(([, high], i) => place(high) - y[i]);
    raw.error_y = { type: "data", symmetric: false, array, arrayminus, color, thickness: 1, width: 2 };
  }
  const faults = crosses(curve, isOverlay() ? color : colour("critical"), 1);
  if (!curve.smooth || (isZoomed() && last - first < SMOOTHING_WINDOWS * curve.smooth.window)) return [raw, faults];
  return [
    { ...raw, opacity: isOverlay() ? 0.22 : 0.35, line: { color, width: 1 } },
    { name: "smoothed", x: curve.smooth.steps, y: curve.smooth.values.map(place), mode: "lines", line: { color, width: 2 } },
    faults,
  ];
}

function shapes(curve) {
  const rule = (step, tone, dash, width) => {
    const line = { color: isOverlay() ? runColour(curve.run) : colour(tone), dash, width };
    return { type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line, layer: "between", opacity: isOverlay() ? 0.6 : 1 };
  };
  const lastGood = data.lastGood[curve.run];
  return [
    ...data.restarts[curve.run].map((step) => rule(step, "quiet", "4px,3px", 1)),
    ...data.rollbacks[curve.run].map((step) => rule(step, "good", "solid", 1)),
    ...(lastGood === null ? [] : [rule(lastGood, "good", "2px,2px", 1.5)]),
    ...curve.onsets.map((onset) => rule(onset.step, onset.severity, "solid", 1.5)),
  ];
}

const plainAxis = () => ({ gridcolor: colour("line"), zeroline: false, exponentformat: "e", minexponent: 4 });

// What every chart shares, the heat maps too.
function frame(figure) {
  const [first, last] = stepRange(figure);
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

function draw(figure) {
  figure.querySelector(".log").setAttribute("aria-pressed", isLog(figure));
  if (figure.closest("details:not([open]), [hidden]")) return;
  const curves = curvesOf(figure);
  const { place, axis } = valueAxis(valuesInView(figure), isLog(figure));
  const drawn = [abandonedTraces, forecastTraces, traces].flatMap((build) => curves.flatMap((curve) => build(curve, place)));
  drawPlot(figure.querySelector(".plot"), drawn, {
    ...frame(figure),
    yaxis: { ...plainAxis(), ...axis, fixedrange: true, nticks: 6, ticklabelstandoff: 4, automargin: true },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    shapes: curves.flatMap(shapes),
  });
}

function drawPlot(plot, drawn, layout) {
  const isNew = !plot.data;
  Plotly.react(plot, drawn, layout, config);
  if (!isNew) return;
  plot.on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change) zoomTo(Math.floor(change["xaxis.range[0]"]), Math.ceil(change["xaxis.range[1]"]));
  });
  plot.on("plotly_doubleclick", () => zoomTo());
}

// Brings the charts and their controls up to date with `data` and `choices`.
function render() {
  const lastDrawn = Math.max(data.span[1], ...data.charts.flat().map((curve) => curve.forecast?.last ?? -Infinity));
  if (choices.zoom[0] >= (choices.zoom[1] === null ? data.span[1] : lastDrawn)) choices.zoom = [null, null]; // as after a restart
  all("#from, #to").forEach((input, side) => "typing" in input.dataset || (input.value = shownSteps()[side]));
  for (const toggle of all(".toggle")) toggle.setAttribute("aria-pressed", !isHidden(toggle.dataset.run));
  all("figure[data-chart]").forEach(draw);
  showValues(cursor);
  dispatchEvent(new Event("render"));
}

function zoomTo(first = null, last = null) {
  choices.zoom = [first, last];
  render();
}

// A typed end that passes the other end takes the zoom with it, to the end of the run on that side.
function zoomToTyped(side, typed) {
  const zoom = choices.zoom.with(side, Number.isFinite(typed) ? Math.round(typed) : null);
  const passes = (other) => zoom[side] !== null && (side === 0 ? zoom[0] >= other : zoom[1] <= other);
  if (passes(zoom[1 - side] ?? data.span[1 - side])) zoom[1 - side] = null;
  if (passes(data.span[1 - side])) zoom[side] = data.span[1 - side] + (side === 0 ? -1 : 1);
  zoomTo(...zoom);
}

function stepUnder(plot, event) {
  const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const [first, last] = stepRange(plot.closest("figure"));
  return first + ((event.clientX - area.left) / area.width) * (last - first);
}

function nearestIndex(steps, step) {
  return steps.reduce((best, each, i) => (Math.abs(each - step) < Math.abs(steps[best] - step) ? i : best), 0);
}

// Under every chart at once: its logged value nearest to `step`.
function showValues(step) {
  cursor = step;
  for (const figure of all("figure[data-chart]")) {
    const readings = step === null ? [] : curvesOf(figure).map((curve) => reading(curve, step));
    figure.querySelector(".readout").replaceChildren(...readings);
  }
}

// On a live page, the reading of a run that has rollouts is a link to them.
function reading(curve, step) {
  const nearest = nearestIndex(curve.steps, step);
  const [logged, rollouts, forecast] = [curve.steps[nearest], data.rollouts?.[curve.run], curve.forecast];
  const isAhead = forecast && step - curve.steps.at(-1) > forecast.last - step;
  const element = document.createElement(rollouts && !isAhead ? "a" : "span");
  if (element.localName === "a") element.href = `#rollouts?${new URLSearchParams({ run: rollouts, step: logged })}`;
  element.style.color = runColour(curve.run);
  element.textContent = isAhead
    ? `forecast: ${forecast.low} to ${forecast.high}`
    : `${isOverlay() ? "" : "step "}${logged}: ${curve.values[nearest] ?? "not finite"}`;
  return element;
}

// Returns the index to which a key moves from `index`, among `count`, or undefined for any other key.
function moveByKey(key, index, count) {
  const moved = { ArrowLeft: index - 1, ArrowRight: index + 1, PageUp: index - 10, PageDown: index + 10, Home: 0, End: count }[key];
  return moved === undefined ? undefined : Math.max(0, Math.min(count - 1, moved));
}

function readByKey(plot, event) {
  const [figure, [first, last]] = [plot.closest("figure"), shownSteps()];
  const logged = new Set(curvesOf(figure).flatMap((curve) => curve.steps));
  const steps = [...logged].filter((step) => step >= first && step <= last).sort((a, b) => a - b);
  const index = moveByKey(event.key, cursor === null ? steps.length : nearestIndex(steps, cursor), steps.length);
  if (index === undefined || !steps.length) return;
  event.preventDefault();
  showValues(steps[index]);
}

// A finger leaves as soon as it has tapped, so its reading stays. So does one that the mouse may move down to.
for (const type of ["pointermove", "pointerdown"]) on(type, ".js-plotly-plot", (plot, event) => showValues(stepUnder(plot, event)));
on("pointerleave", "figure", (figure, event) => event.target === figure && event.pointerType === "mouse" && showValues(null));
on("keydown", ".plot", readByKey);
// Only the chart that has the focus is read aloud.
on("focus", ".plot, .heat", (plot) => plot.nextElementSibling.setAttribute("aria-live", "polite"));
on("blur", ".plot, .heat", (plot) => plot.nextElementSibling.removeAttribute("aria-live"));
on("click", "#reset", () => zoomTo());
on("click", ".log", (button) => {
  const figure = button.closest("figure");
  choices.logAxes[figure.dataset.key] = !isLog(figure);
  draw(figure);
});
on("click", ".toggle", (button) => {
  const name = data.names[button.dataset.run];
  const others = choices.hiddenRuns.filter((each) => each !== name);
  choices.hiddenRuns = isHidden(button.dataset.run) ? others : [...others, name];
  render();
});
on("click", ".goto", (button) => {
  const [first, last] = data.span;
  const [step, reach] = [+button.dataset.step, Math.min(100, Math.max(10, (last - first) / 10))];
  zoomTo(Math.floor(Math.max(first, step - reach)), Math.ceil(Math.min(last, step + reach)));
  document.getElementById("signals").scrollIntoView({ behavior: "smooth" });
});
on("input", "#from, #to", (input) => (input.dataset.typing = ""));
on("change", "#from, #to", (input) => {
  delete input.dataset.typing;
  zoomToTyped(+(input.id === "to"), input.valueAsNumber);
});
on("toggle", "#more", render);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
addEventListener("DOMContentLoaded", render);
