// Asks the server for news every second, and changes only what differs, so that zoom, focus and scrolling survive.
"use strict";

const POLL_MS = 1000;
const TIMEOUT_MS = 30_000;
const DRAWN_BY_SCRIPT = ".plot, .heat, .readout";
const byId = (id) => document.getElementById(id);
const keyOf = (node) => `${node.nodeName} ${node.id || node.dataset?.key || headingOf(node) || node.classList?.[0] || ""}`;
let [version, title] = [0, document.title];

function parse(html) {
  const template = document.createElement("template");
  template.innerHTML = html;
  return template.content;
}

// Makes the children of `old` match those of `fresh`. A node is kept if one with the same key is still there.
function morphChildren(old, fresh) {
  const spare = Map.groupBy([...old.childNodes], keyOf);
  const pairs = [...fresh.childNodes].map((node) => [spare.get(keyOf(node))?.shift(), node]);
  for (const gone of [...spare.values()].flat()) {
    gone.querySelectorAll?.(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
    gone.remove();
  }
  pairs.forEach(([kept, node], index) => {
    if (old.childNodes[index] !== (kept ?? node)) old.insertBefore(kept ?? node, old.childNodes[index] ?? null);
    if (kept) morph(kept, node);
  });
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
  } else if (!old.matches(DRAWN_BY_SCRIPT)) {
    for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (["open", "data-typing"].includes(name) || value === old.getAttribute(name)) continue;
      if (value === null) old.removeAttribute(name);
      else old.setAttribute(name, value);
    }
    morphChildren(old, fresh);
  }
}

function show(snapshot) {
  [version, data, title] = [snapshot.version, snapshot.data, `${snapshot.title} · whyrl view`];
  morphChildren(byId("diagnosis"), parse(snapshot.html));
  const badges = new Map(all("#diagnosis > header .badge").map((badge) => [badge.textContent, badge.cloneNode(true)]));
  byId("badges").replaceChildren(...badges.values());
  render();
}

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

async function request(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

async function poll() {
  await request(`state?version=${version}`).then(JSON.parse).then(update, disconnect).catch(reportError);
  setTimeout(poll, POLL_MS);
}

function update(state) {
  if (state.snapshot) show(state.snapshot);
  document.title = title;
  document.body.classList.remove("disconnected");
  setText("arrival", state.arrival);
  setText("problems", state.problems.join("\n"));
  dispatchEvent(new CustomEvent("index", { detail: state.indexVersion }));
}

// A verdict that is no longer being checked must not look current.
function disconnect(error) {
  if (document.body.classList.contains("disconnected")) return;
  const why = error.name === "Error" ? error.message : "whyrl view does not answer.";
  document.title = `disconnected · ${title}`;
  document.body.classList.add("disconnected");
  setText("arrival", "");
  setText("problems", `This page has not been updated since ${new Date().toLocaleTimeString()}. ${why}`);
}

addEventListener("DOMContentLoaded", poll);
