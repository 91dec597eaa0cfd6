// Learning curves of any metric, for the trials that the table lists.

import { data, getTrialName } from "data.js";
import { createCard, createElement, createNote } from "dom.js";
import { createPlot, toPixels, updatePlot } from "plots.js";

const MAX_BACKGROUND_CURVES = 200;

function escapeLabel(text) {
  return text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("$", "&#36;");
}

function buildTrace(indexes, metricIndex, name, line) {
  const trace = { x: [], y: [], customdata: [], hovertext: [] };
  for (const index of indexes) {
    const [positions, values] = data.trials[index].curves[metricIndex];
    trace.x.push(...positions, null);
    trace.y.push(...values, null);
    trace.customdata.push(...Array(positions.length + 1).fill(index));
    trace.hovertext.push(...Array(positions.length + 1).fill(escapeLabel(getTrialName(index))));
  }
  // A line of one point is invisible without a marker.
  const hasSinglePoints = indexes.some((index) => data.trials[index].curves[metricIndex][0].length === 1);
  const mode = hasSinglePoints ? "lines+markers" : "lines";
  return { ...trace, name, line, mode, marker: { size: 3 }, type: "scatter", hoverinfo: "x+y+text" };
}

function buildFigure(indexes, metricIndex, isLog) {
  const { palette, grey, layout } = data.curveStyle;
  const others = indexes.slice(palette.length);
  const sampled = others.filter((_, row) => row % Math.ceil(others.length / MAX_BACKGROUND_CURVES) === 0);
  const name = sampled.length < others.length ? `${sampled.length} of ${others.length} others` : "others";
  const coloured = indexes.slice(0, palette.length).map((index, row) => {
    const line = { color: palette[row], width: 2, dash: data.table.rows[index][1] === "pruned" ? "dot" : "solid" };
    return buildTrace([index], metricIndex, escapeLabel(getTrialName(index)), line);
  });
  const background = { ...buildTrace(sampled, metricIndex, name, { color: grey, width: 1 }), opacity: 0.45 };
  const scale = isLog ? { type: "log", tickformat: "~g", nticks: 6 } : { type: "linear" };
  const yaxis = { ...layout.yaxis, ...scale, title: { text: escapeLabel(data.metrics[metricIndex]) } };
  return { data: [background, ...coloured], layout: { ...structuredClone(layout), yaxis } };
}

// Returns the card, and a function that sets the trials to draw.
export function createCurves() {
  if (!data.metrics.length || !data.trials.some((trial) => trial.curves.some(([positions]) => positions.length > 1))) {
    return [createCard(null, createNote("No trial has reported a number more than once.")), () => {}];
  }
  let indexes = data.ranking;
  const options = data.metrics.map((name) => createElement("option", {}, name));
  const metric = createElement("select", { id: "curve-metric", onchange: redraw }, options);
  const logScale = createElement("input", { type: "checkbox", onchange: redraw });
  const plot = createPlot("curves", buildFigure(indexes, 0, false), (graph, index) => {
    const [positions, values] = data.trials[index].curves[metric.selectedIndex];
    return [positions.map((position, row) => toPixels(graph, position, values[row]))];
  });

  function redraw() {
    updatePlot(plot, buildFigure(indexes, metric.selectedIndex, logScale.checked));
  }

  const labels = [createElement("label", {}, "Metric ", metric), createElement("label", {}, logScale, " Log scale")];
  const note = createNote("The first rows of the trial table are in colour. Filter or sort it to compare other trials.");
  const card = createCard(null, createElement("div", { className: "controls" }, labels), plot, note);
  return [card, (newIndexes) => ((indexes = newIndexes), redraw())];
}
