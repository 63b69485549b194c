// Renders the output of `build_page_data` in page.py. User text is inserted only as text nodes, or escaped for Plotly.
"use strict";

const COLORS = ["#2f7de1", "#e8890c", "#1fa97a", "#d9485f", "#8f68d8", "#17a5bd", "#b3902b", "#d668b5", "#7d8898"];
const OVERVIEW_CHARTS = { 41: "reward", 24: "validation_cider" }; // by the Grafana panelId that Ray requests
const POLL_INTERVAL_MILLISECONDS = 3000;

const query = new URLSearchParams(location.search);
const isSingleChart = location.pathname.startsWith("/d-solo/");
const getElement = (id) => document.getElementById(id);
const chartPanels = new Map();
const renderedJson = new WeakMap();
let data = JSON.parse(getElement("data").textContent);
const isLive = data === null;

function createElement(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Return whether `value` has changed. Skipping unchanged nodes saves CPU time and preserves the text selection.
function updateRenderedValue(node, value) {
  const json = JSON.stringify(value);
  return renderedJson.get(node) !== json && renderedJson.set(node, json);
}

function renderList(id, items, createItem) {
  if (updateRenderedValue(getElement(id), items)) getElement(id).replaceChildren(...items.map(createItem));
}

const formatCount = (number) => number.toLocaleString("en");
const createNote = (text) => createElement("small", {}, text);
const escapeForPlotly = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function createRunSummary(run) {
  const stages = run.stages.map(({ name, done: step, total, took: elapsed, left: remaining }) =>
    createElement("div", {},
      `${name} ${formatCount(step)} / ${formatCount(total)}`,
      createElement("progress", { max: total || 1, value: step }),
      createNote(isLive && step < total ? `${elapsed} so far, ETA ${remaining}` : `took ${elapsed}`)));
  const best = run.best
    ? [createElement("div", {}, createElement("b", {}, run.best.cider.toFixed(1)),
      createNote(`best CIDEr ×100, step ${formatCount(run.best.step)}`))]
    : [];
  const title = createElement("div", {}, createElement("h1", { dir: "auto" }, run.name), createNote(run.recipe));
  return createElement("div", { className: "run" }, title, ...best, ...stages);
}

function createSamplePanel({ id, source, captions, reference }) {
  const lines = [...captions, ["reference", reference]].flatMap(([label, text]) =>
    [createElement("dt", {}, label), createElement("dd", { dir: "auto" }, text ?? "")]);
  const image = source ? [createElement("img", { src: source, alt: id, title: id })] : [];
  return createElement("figure", { className: "panel" }, ...image,
    createElement("figcaption", {}, createElement("dl", {}, ...lines), source ? "" : createNote(`image ${id}`)));
}

function createScoreTable({ columns, rows }) {
  const createRow = (tag, cells) => createElement("tr", {}, ...cells.map((cell) => createElement(tag, {}, cell)));
  return createElement("table", { className: "panel" },
    createRow("th", columns), ...rows.map((cells) => createRow("td", cells)));
}

// Insert a gap in training curves between stages, because the generator's loss is a different quantity in each.
function buildPoints(line, axis) {
  const [x, y] = [[...line[axis]], [...line.values]];
  for (const { start } of line.sparse ? [] : [...data.runs[line.run].stages].reverse()) {
    const first = line.steps.findIndex((step) => step > start);
    if (first > 0) [x, y].forEach((list) => list.splice(first, 0, null));
  }
  return { x, y };
}

// Return a vertical line at the start of each later stage within the chart's x range.
function buildStageMarkers(chart, axis, color) {
  if (data.runs.length > 1) return [];
  const xs = chart.lines.flatMap((line) => [line[axis][0], line[axis].at(-1)]);
  return data.runs[0].stages
    .map((stage) => ({ name: stage.name, x: axis === "steps" ? stage.start : stage.minute }))
    .filter(({ x }) => x > 0 && Math.min(...xs) <= x && x < Math.max(...xs))
    .map(({ name, x }) => ({
      type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, layer: "below",
      line: { color, width: 1, dash: "dot" },
      label: {
        text: escapeForPlotly(name.toUpperCase()), textangle: -90, textposition: "start", xanchor: "left",
        yanchor: "top", padding: 1, font: { size: 9, color },
      },
    }));
}

function drawChart(chart) {
  if (!chartPanels.has(chart.title)) {
    const plot = createElement("div", { className: "plot" });
    const panel = createElement("div", { className: "panel chart" },
      createElement("h3", {}, chart.title), createNote(chart.note), plot);
    panel.dataset.chart = chart.name;
    chartPanels.set(chart.title, getElement(chart.section).appendChild(panel));
  }
  const panel = chartPanels.get(chart.title);
  panel.style.order = data.charts.indexOf(chart);
  const axis = getElement("axis").value;
  const bounds = panel.getBoundingClientRect();
  const isOffscreen = isLive && renderedJson.has(panel) && (bounds.bottom < 0 || bounds.top > innerHeight);
  if (isOffscreen || !updateRenderedValue(panel, [chart, axis])) return;

  const { color: textColor, backgroundColor, fontFamily: family } = getComputedStyle(panel);
  const mutedColor = getComputedStyle(panel.querySelector("small")).color;
  const gridColor = "rgba(128, 138, 155, 0.18)";
  const traces = chart.lines.map((line) => ({
    name: escapeForPlotly(line.label), ...buildPoints(line, axis),
    mode: line.values.length < (line.sparse ? 60 : 2) ? "lines+markers" : "lines",
    line: { color: COLORS[line.colour % COLORS.length], width: 1.8 }, marker: { size: 5 },
  }));
  const layout = {
    uirevision: axis, // preserves the zoom and the hidden curves across updates
    margin: { l: 42, r: 6, t: 24, b: 24 }, paper_bgcolor: backgroundColor, plot_bgcolor: backgroundColor,
    font: { family, size: 11, color: mutedColor },
    xaxis: { showgrid: false, zeroline: false, linecolor: gridColor, hoverformat: ",~f" },
    yaxis: { gridcolor: gridColor, zerolinecolor: gridColor, hoverformat: ".4~g", automargin: true, ticklabelstandoff: 4 },
    showlegend: traces.length <= COLORS.length,
    legend: { orientation: "h", x: 1, xanchor: "right", y: 1, yanchor: "bottom" },
    hovermode: traces.length <= COLORS.length ? "x unified" : "closest",
    hoverlabel: { bgcolor: backgroundColor, font: { color: textColor }, namelength: -1 },
    shapes: buildStageMarkers(chart, axis, mutedColor),
  };
  Plotly.react(panel.lastChild, traces, layout, { displayModeBar: false, responsive: true, showTips: false });
}

function drawPage() {
  if (!data) return;
  if (isSingleChart) {
    const requestedChart = data.charts.find((chart) => chart.name === OVERVIEW_CHARTS[query.get("panelId")]);
    getElement("notice").textContent = requestedChart ? "" : "The run's curves will appear here.";
    return requestedChart && drawChart(requestedChart);
  }
  getElement("notice").textContent = data.charts.length ? "" : "Nothing has been logged yet.";
  document.title = `${data.runs.map((run) => run.name).join(", ")} · duelcap`;
  const warnings = data.runs.flatMap((run) =>
    run.warnings.map((text) => (data.runs.length > 1 ? `${run.name}. ${text}` : text)));
  document.body.classList.toggle("comparison", data.runs.length > 1);
  renderList("runs", data.runs, createRunSummary);
  renderList("warnings", warnings, (text) => createElement("p", {}, text));
  renderList("samples", data.pictures, createSamplePanel);
  renderList("scores", data.scores.rows.length ? [data.scores] : [], createScoreTable);
  data.charts.forEach(drawChart);
}

async function pollData() {
  if (!document.hidden) {
    const response = await fetch("/data").catch(() => null);
    if (response?.status === 401) return location.reload();
    const newData = response?.ok && (await response.json().catch(() => null));
    if (newData) {
      data = newData;
      drawPage();
    } else {
      getElement("notice").textContent = "The run has ended or is unreachable. “duelcap report RUN” writes this page as a file.";
    }
  }
  setTimeout(pollData, POLL_INTERVAL_MILLISECONDS);
}

if (["light", "dark"].includes(query.get("theme"))) document.documentElement.style.colorScheme = query.get("theme");
document.body.classList.toggle("single-chart", isSingleChart);
getElement("axis").addEventListener("change", drawPage);
addEventListener("scroll", () => isLive && !isSingleChart && data?.charts.forEach(drawChart));
isLive ? pollData() : drawPage();
