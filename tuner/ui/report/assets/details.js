// The panel that shows the selected trial.

import { addSelectionListener, data, getTrialName, selection, selectTrial } from "data.js";
import { createCopyBlock, createElement, createNote, formatCell } from "dom.js";

const SVG = "http://www.w3.org/2000/svg";
const panel = document.getElementById("details");

export function createConfigBlocks(trial) {
  return [
    ...createCopyBlock({ "Copy as Python": trial.python, "Copy as JSON": trial.json }),
    ...(trial.checkpoint ? createCopyBlock({ "Copy checkpoint path": trial.checkpoint }, "path") : []),
  ];
}

function createSparkline([positions, values]) {
  const scale = (value, all) => (value - Math.min(...all)) / (Math.max(...all) - Math.min(...all) || 1);
  const svg = document.createElementNS(SVG, "svg");
  const line = svg.appendChild(document.createElementNS(SVG, "polyline"));
  svg.style.cssText = "width:150px;height:32px;fill:none;stroke:var(--accent);stroke-width:1.5";
  const points = positions.map((x, row) => [2 + 146 * scale(x, positions), 30 - 28 * scale(values[row], values)]);
  line.setAttribute("points", points.join(" "));
  return svg;
}

function createMetricRow(name, curve) {
  const cells = [name, createSparkline(curve), formatCell(curve[1].at(-1))];
  return createElement("tr", {}, cells.map((cell) => createElement("td", {}, cell)));
}

function createSection(title, ...children) {
  return [createElement("h3", {}, title), ...children];
}

function showSelectedTrial() {
  const { index } = selection;
  panel.hidden = index == null;
  if (panel.hidden) return;
  const [trial, row] = [data.trials[index], data.table.rows[index]];
  const metricRows = trial.curves.flatMap((curve, column) =>
    curve[0].length ? [createMetricRow(data.metrics[column], curve)] : [],
  );
  const metricTable = createElement("div", { className: "scroll" }, createElement("table", {}, metricRows));
  panel.replaceChildren(
    createElement("button", { className: "close", onclick: () => selectTrial(null) }, "Close"),
    createElement("h2", { style: "margin:0" }, getTrialName(index)),
    createNote([row[1], row.at(-1)].filter(Boolean).join(": "), row[1]),
    ...createSection("Config", ...createConfigBlocks(trial)),
    ...(metricRows.length ? createSection("Curves, and last values", metricTable) : []),
    ...(trial.error ? createSection("Error", createElement("pre", {}, trial.error)) : []),
    ...createSection("End of its log", trial.log ? createElement("pre", {}, trial.log) : createNote("It printed nothing.")),
    ...createSection("Directory", ...createCopyBlock({ "Copy path": trial.path }, "path")),
  );
  for (const block of panel.querySelectorAll("h3 + pre:not(:first-of-type)")) block.scrollTop = block.scrollHeight;
}

addSelectionListener(showSelectedTrial);
addEventListener("keydown", (event) => event.key === "Escape" && selectTrial(null));
