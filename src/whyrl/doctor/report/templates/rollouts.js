// The rollout browser. Its query is in the address after `#rollouts?`, so the back button and bookmarks work.
"use strict";

const isBrowsing = () => location.hash.startsWith("#rollouts");
const currentQuery = () => new URLSearchParams(location.hash.split("?").slice(1).join("?"));
let [latestRequest, isLoading, diagnosisScroll] = [0, false, 0];
let press = null; // where a pointer went down on a chart

// With `isNew` false, the query is the same, and what the reader is typing into the form stays.
async function loadRollouts(isNew) {
  const number = ++latestRequest;
  isLoading = true;
  byId("results").setAttribute("aria-busy", isNew);
  const [html, refusal] = await request(`rollouts?${currentQuery()}`).then((text) => [text, ""], (error) => [null, error.message]);
  if (number !== latestRequest) return;
  isLoading = false;
  byId("results").removeAttribute("aria-busy");
  setText("refusal", refusal);
  if (html === null) return;
  morphChildren(byId("results"), parse(html));
  if (isNew) byId("filters")?.reset();
  highlight(isNew);
}

// Marks the searched text, and scrolls each box to its first match.
function highlight(scrolls) {
  const [text, ranges] = [currentQuery().get("text"), []];
  const pattern = new RegExp(text?.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&").replace(/\s+/g, "\\s+"), "giu");
  for (const box of text ? all(currentQuery().get("within") === "prompt" ? "#results .prompt" : "#results .episode pre") : []) {
    const nodes = [...box.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
    const found = nodes.flatMap((node) =>
      [...node.data.matchAll(pattern)].slice(0, 50).map((match) => {
        const range = new Range();
        range.setStart(node, match.index);
        range.setEnd(node, match.index + match[0].length);
        return range;
      }),
    );
    if (scrolls && found.length) box.scrollTop += found[0].getBoundingClientRect().top - box.getBoundingClientRect().top - 40;
    ranges.push(...found);
  }
  CSS.highlights?.set("match", new Highlight(...ranges));
}

function showTab() {
  const wasBrowsing = !byId("browser").hidden;
  if (isBrowsing() && !wasBrowsing) diagnosisScroll = scrollY;
  [byId("diagnosis").hidden, byId("browser").hidden] = [isBrowsing(), !isBrowsing()];
  byId("diagnosis-tab").ariaCurrent = isBrowsing() ? null : "page";
  byId("rollouts-tab").ariaCurrent = isBrowsing() ? "page" : null;
  if (isBrowsing()) {
    byId("rollouts-tab").href = location.hash;
    scrollTo(0, 0);
    loadRollouts(true);
  } else if (wasBrowsing) {
    render();
    requestAnimationFrame(() => scrollTo(0, diagnosisScroll));
  }
}

function submit(form) {
  const address = `#rollouts?${new URLSearchParams([...new FormData(form)].filter(([, value]) => value !== ""))}`;
  if (address === location.hash) loadRollouts(true);
  else location.hash = address;
}

// Opens the rollouts behind the reading of a chart. In an overlay, that is the run whose curve is nearest to `y`.
function openReading(plot, y) {
  const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const figure = plot.closest("figure");
  const { place, axis } = valueAxis(valuesInView(figure), isLog(figure));
  const [low, high] = axis.range ?? [0, 1];
  const distance = (curve) => {
    const value = place(curve.values[nearestIndex(curve.steps, cursor)]);
    const height = ((axis.type === "log" ? Math.log10(value) : value) - low) / (high - low);
    return Math.abs(area.bottom - height * area.height - y) || 0;
  };
  const [nearest] = curvesOf(figure).filter((curve) => data.rollouts[curve.run]).sort((a, b) => distance(a) - distance(b));
  const link = nearest && reading(nearest, cursor);
  if (link?.href) location.hash = link.hash;
}

// Plotly covers the page while a button is down, so a click is a release near the press. It waits for a double click.
on("pointerdown", ".plot.js-plotly-plot", (plot, event) => {
  clearTimeout(press?.timer);
  const isSecond = press && event.timeStamp - press.event.timeStamp < 350;
  press = { plot, event, opens: event.pointerType === "mouse" && event.button === 0 && !isSecond };
});
on("pointerup", "html", (_, event) => {
  if (!press?.opens) return;
  press.opens = false;
  if (Math.hypot(event.clientX - press.event.clientX, event.clientY - press.event.clientY) > 4) return;
  const [{ plot }, step] = [press, stepUnder(press.plot, event)];
  press.timer = setTimeout(() => {
    showValues(step);
    openReading(plot, event.clientY);
  }, 350);
});
on("keydown", ".plot", (plot, event) => event.key === "Enter" && plot.nextElementSibling.querySelector("a")?.click());
on("submit", "#filters", (form, event) => {
  event.preventDefault();
  submit(form);
});
on("change", "#filters select", (select) => {
  if (select.name === "run") location.hash = `#rollouts?${new URLSearchParams({ run: select.value })}`;
  else submit(select.form);
});
on("click", "#newer", () => loadRollouts(true));
// New rollouts do not move what is being read. They replace only a result that is empty or still incomplete.
addEventListener("index", ({ detail: indexVersion }) => {
  const found = byId("found");
  if (!isBrowsing() || isLoading || +found?.dataset.version === indexVersion) return;
  if (found && "settled" in found.dataset) byId("newer").hidden = false;
  else if (found || !byId("refusal").textContent) loadRollouts(false);
});
addEventListener("hashchange", showTab);
addEventListener("DOMContentLoaded", showTab);
