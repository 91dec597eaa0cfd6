// Draws figures when they scroll into view, and marks the selected trial on an overlay.
// Restyling a figure instead would take plotly a tenth of a second for each.

import { addSelectionListener, selection, selectTrial } from "data.js";
import { createElement } from "dom.js";

const plots = new Map(); // From a container to its figure, overlay and function that locates a trial.
const SVG = "http://www.w3.org/2000/svg";

const visibility = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => drawPlot(entry.target)),
  { rootMargin: "200px" },
);

export function createPlot(kind, figure, locateTrial = locateInFigure) {
  const container = createElement("div", { className: "plot" }, createElement("div"));
  const overlay = container.appendChild(document.createElementNS(SVG, "svg"));
  overlay.classList.add("marks");
  container.dataset.kind = kind;
  container.style.minHeight = `${figure.layout.height}px`;
  plots.set(container, { figure, overlay, locateTrial });
  visibility.observe(container);
  return container;
}

export function updatePlot(container, figure) {
  plots.get(container).figure = figure;
  drawPlot(container);
}

async function drawPlot(container) {
  visibility.unobserve(container);
  const { figure } = plots.get(container);
  const graph = container.firstChild;
  const isNew = !graph.data;
  const font = { ...figure.layout.font, color: getComputedStyle(document.body).color };
  const layout = { ...figure.layout, font, paper_bgcolor: "rgba(0,0,0,0)" };
  await Plotly.react(graph, figure.data, layout, { responsive: true, displayModeBar: false });
  if (isNew) {
    graph.on("plotly_click", ({ points }) => points[0].customdata != null && selectTrial(points[0].customdata));
    graph.on("plotly_afterplot", () => markTrial(container));
  }
  markTrial(container);
  container.dataset.drawn = "";
}

function markTrial(container) {
  const { overlay, locateTrial } = plots.get(container);
  const graph = container.firstChild;
  const paths = graph._fullLayout && selection.index != null ? locateTrial(graph, selection.index) : [];
  overlay.replaceChildren(
    ...paths.map((points) => {
      const isPoint = points.length === 1;
      const shape = document.createElementNS(SVG, isPoint ? "circle" : "polyline");
      const attributes = isPoint ? { cx: points[0][0], cy: points[0][1], r: 8 } : { points: points.join(" ") };
      for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
      return shape;
    }),
  );
}

export function toPixels(graph, x, y) {
  const { xaxis, yaxis } = graph._fullLayout;
  return [xaxis._offset + xaxis.d2p(x), yaxis._offset + yaxis.d2p(y)];
}

// Returns the trial's position as lists of pixel coordinates: one pair for a point, several for a line.
function locateInFigure(graph, index) {
  const { meta } = graph.layout;
  if (!meta) {
    return graph.data.flatMap(({ customdata = [], base, x, y }) =>
      customdata.flatMap((value, row) => (value === index ? [[toPixels(graph, base[row] + x[row] / 2, y[row])]] : [])),
    );
  }
  const row = meta.indexes.indexOf(index);
  if (row < 0) return [];
  if (meta.x) return [[toPixels(graph, meta.x[row], meta.y[row])]];
  const { l, t, w, h } = graph._fullLayout._size;
  const { dimensions } = graph.data[0];
  return [
    dimensions.map(({ values, range: [lower, upper] }, column) => [
      l + (w * column) / (dimensions.length - 1),
      t + h * (1 - (values[row] - lower) / (upper - lower || 1)),
    ]),
  ];
}

addSelectionListener(() => plots.forEach((_, container) => markTrial(container)));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () =>
  plots.forEach((_, container) => "drawn" in container.dataset && drawPlot(container)),
);
