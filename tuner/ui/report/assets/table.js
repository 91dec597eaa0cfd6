// The table of trials: sorted by a column, filtered by each, and shown a page at a time.

import { addSelectionListener, data, selection } from "data.js";
import { createCard, createElement, createNote, createTrialRow } from "dom.js";
import { parseFilter } from "filters.js";

const PAGE_SIZE = 25;
const { columns, rows } = data.table;
const collator = new Intl.Collator(undefined, { numeric: true });

// Numbers come first in either direction, then text, then empty cells.
function compareCells(a, b, direction) {
  const getKindRank = (value) => (typeof value === "number" ? 0 : value == null ? 2 : 1);
  return getKindRank(a) - getKindRank(b) || direction * (typeof a === "number" ? a - b : collator.compare(a, b));
}

// `onChange` receives the indexes of the listed trials, in order.
export function createTable(onChange) {
  let [sorted, listed, page] = [data.ranking, data.ranking, 0];
  const headers = columns.map((name, column) =>
    createElement("th", {}, createElement("button", { onclick: () => sortRows(column) }, name)),
  );
  const inputs = columns.map((name) =>
    createElement("input", { type: "search", placeholder: "filter", ariaLabel: `Filter ${name}`, oninput: filterRows }),
  );
  const body = createElement("tbody");
  const range = createElement("span", { id: "range" });
  const previous = createElement("button", { onclick: () => showPage(page - 1) }, "Previous");
  const next = createElement("button", { id: "next-page", onclick: () => showPage(page + 1) }, "Next");

  function sortRows(column) {
    const direction = headers[column].ariaSort === "ascending" ? -1 : 1;
    for (const header of headers) header.ariaSort = null;
    headers[column].ariaSort = direction > 0 ? "ascending" : "descending";
    sorted = data.ranking.toSorted((a, b) => compareCells(rows[a][column], rows[b][column], direction));
    filterRows();
  }

  function filterRows() {
    const filters = inputs.flatMap((input, column) => {
      const predicate = parseFilter(input.value);
      input.setCustomValidity(predicate ? "" : "A comparison requires a number.");
      return predicate && input.value ? [(index) => predicate(rows[index][column])] : [];
    });
    listed = sorted.filter((index) => filters.every((filter) => filter(index)));
    showPage(0);
    onChange(listed);
  }

  function showPage(newPage) {
    page = newPage;
    const start = page * PAGE_SIZE;
    const indexes = listed.slice(start, start + PAGE_SIZE);
    body.replaceChildren(...indexes.map((index) => createTrialRow(index, rows[index])));
    for (const row of body.rows) row.classList.add(rows[row.dataset.index][1]);
    range.textContent = listed.length ? `${start + 1}-${start + indexes.length} of ${listed.length}` : "No trials";
    previous.disabled = page === 0;
    next.disabled = start + PAGE_SIZE >= listed.length;
  }

  addSelectionListener(() => {
    const selectedPage = Math.floor(listed.indexOf(selection.index) / PAGE_SIZE);
    if (selectedPage >= 0 && selectedPage !== page) showPage(selectedPage);
  });
  showPage(0);
  const filterCells = inputs.map((input) => createElement("th", {}, input));
  const head = createElement("thead", {}, createElement("tr", {}, headers), createElement("tr", {}, filterCells));
  return createCard(
    null,
    createNote("Filter a column by a value (adam), comparisons (> 0.1, <= 1), != value, or ~ part of the text."),
    createElement("div", { className: "scroll" }, createElement("table", {}, head, body)),
    createElement("div", { className: "controls" }, previous, range, next),
  );
}
