// The report's data, and which trial is selected. Trials are identified by their index in `data.trials`.

export const data = JSON.parse(document.getElementById("data").textContent);
export const selection = { index: null };
const listeners = [];

export function addSelectionListener(listener) {
  listeners.push(listener);
}

export function selectTrial(index) {
  selection.index = index;
  for (const listener of listeners) listener();
}

export function getTrialName(index) {
  return data.table.rows[index][0];
}
