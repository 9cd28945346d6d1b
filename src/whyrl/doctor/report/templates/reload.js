// While `whyrl doctor --watch` rewrites this file, the page loads it again, and keeps what the reader has chosen.
"use strict";

const RELOAD_MS = 10_000;
const IDLE_MS = 3000; // A reload waits until the reader has done nothing for this long.
const sections = () => all("details").map((each) => [each.id || headingOf(each), each]);
let lastInput = 0;

if (history.state) {
  Object.assign(choices, history.state.choices);
  const open = new Map(history.state.open);
  for (const [name, details] of sections()) details.open = open.get(name) ?? details.open;
  for (const input of all(".metrics input")) input.checked ||= history.state.metrics.includes(input.name + input.value);
}

function reloadIfIdle() {
  const isReading = !document.hidden && (Date.now() - lastInput < IDLE_MS || !getSelection().isCollapsed);
  if (isReading) return;
  const metrics = all(".metrics input:checked").map((input) => input.name + input.value);
  history.replaceState({ choices, metrics, open: sections().map(([name, details]) => [name, details.open]) }, "");
  location.reload();
}

for (const type of ["pointerdown", "pointermove", "keydown", "wheel"]) on(type, "html", () => (lastInput = Date.now()));
if (data.staleAt) setTimeout(() => setInterval(reloadIfIdle, 1000), RELOAD_MS - 1000);
if (data.staleAt && Date.now() / 1000 > data.staleAt) {
  document.title = `out of date · ${document.title}`;
  document.body.classList.add("disconnected");
  document.getElementById("watched").append(" It has not been written again for minutes, so the watch may have ended.");
}
