// Fills each section of the page.

import { createCurves } from "curves.js";
import { data, getTrialName } from "data.js";
import { createConfigBlocks } from "details.js";
import { createCard, createElement, createNote, createTrialRow, formatCell, linkToTrial } from "dom.js";
import { createPlot } from "plots.js";
import { createTable } from "table.js";

const MAX_FAILED_LINKS = 12;
const MAX_SUMMARY_ROWS = 200;

function fillSection(id, ...children) {
  document.getElementById(id).append(...children.flat().filter(Boolean));
}

function createGrid(cards, className = "grid") {
  return createElement("div", { className }, cards);
}

// An optional figure is left out when it does not apply. Any other says why it is missing.
function createFigureCard(kind, title, caption, isOptional = false) {
  const { value, reason } = data.figures[kind];
  if (!value) return isOptional ? null : createCard(title, createNote(reason));
  return createCard(title, caption && createNote(caption), createPlot(kind, value));
}

function createTrialButton(index) {
  return linkToTrial(createElement("button", {}, getTrialName(index)), index);
}

function createSimpleTable(columns, rows) {
  const header = createElement("tr", {}, columns.map((name) => createElement("th", {}, name)));
  return createElement("div", { className: "scroll short" }, createElement("table", {}, header, rows));
}

function createWinnerCard() {
  const { value: winner, reason } = data.winner;
  if (!winner) return createCard(null, createNote(reason));
  return createCard(
    null,
    createNote(winner.criterion),
    createNote(winner.score, "score"),
    ...winner.notes.map((note) => createNote(note, "")),
    createElement("div", { className: "controls" }, "Trial", createTrialButton(winner.index)),
    ...createConfigBlocks(data.trials[winner.index]),
  );
}

function createSummaryCard({ title, columns, rows }) {
  const elements = rows.slice(0, MAX_SUMMARY_ROWS).map(([index, ...cells]) => createTrialRow(index, cells));
  const suffix = rows.length > MAX_SUMMARY_ROWS ? ` (${MAX_SUMMARY_ROWS} of ${rows.length})` : "";
  return createCard(title + suffix, createSimpleTable(columns, elements));
}

function createParameterCard({ name, range, edge, figure }) {
  const hint = edge && createNote(`The best trials lie at the ${edge} end of its range.`, "hint");
  return createCard(name, createNote(range || "\u00a0"), createPlot("parameter", figure), hint);
}

function createFailureCard({ summary, traits, indexes }) {
  const hiddenCount = indexes.length - MAX_FAILED_LINKS;
  const links = [...indexes.slice(0, MAX_FAILED_LINKS).map(createTrialButton), hiddenCount > 0 && `and ${hiddenCount} more`];
  const notes = traits.map((trait) => createNote(`All of them have ${trait}.`, "hint"));
  return createCard(summary, ...notes, createElement("div", { className: "controls" }, links));
}

function describeImportance() {
  const explained = data.explained.value ?? 0;
  const warning = explained < 0.3 ? " That is too little to rely on these shares." : "";
  return `The parameters explain ${Math.round(100 * explained)}% of the variation in the trials' ranks.${warning}`;
}

document.title = document.querySelector("h1").textContent = data.title;
fillSection("subtitle", data.subtitle);
fillSection("counts", data.counts.map(([status, count]) => createElement("span", { className: `badge ${status}` }, `${count} ${status}`)));
fillSection(
  "winner",
  createGrid([
    createFigureCard("pareto", "Pareto front", "No trial beats one on the front in every objective.", true),
    createWinnerCard(),
    createFigureCard("configs", "Configs over their repeats", null, true),
    createFigureCard("best", "Scores in the order of the search"),
    ...(data.tables.value ?? []).map(createSummaryCard),
  ]),
);
fillSection(
  "mattered",
  createGrid([
    createFigureCard("importance", "Importance", describeImportance()),
    createFigureCard("heatmap", "Grid", "Each cell shows the best of its finished trials.", true),
  ]),
  createGrid((data.parameters.value ?? []).map(createParameterCard), "grid small"),
  createFigureCard("parallel", "Parallel coordinates", "Finished trials; darker is better. Drag along an axis to select.", true),
);
const [curvesCard, setCurveTrials] = createCurves();
fillSection("curves", curvesCard);
fillSection("failures", data.failures.length ? data.failures.map(createFailureCard) : createNote("No trial failed."));
const timeRows = data.time.map((cells) => createElement("tr", {}, cells.map((cell) => createElement("td", {}, formatCell(cell)))));
fillSection(
  "time",
  createCard(null, createSimpleTable(["status", "trials", "training time"], timeRows)),
  createFigureCard("timeline", "Timeline"),
);
const suggestions = (data.suggestions.value ?? []).map((suggestion) => createElement("li", {}, suggestion));
fillSection("next", suggestions.length ? createCard(null, createElement("ul", {}, suggestions)) : createNote("These results suggest no change."));
fillSection("trials", createTable(setCurveTrials));
