// Parses a column's filter: conditions such as "> 0.1, <= 1", "adam", "!= sgd" or "~ memory", all of which must hold.

import { formatCell } from "dom.js";

const ORDERINGS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };

// Returns a predicate on a cell's value, or null if the filter compares with something that is not a number.
export function parseFilter(filter) {
  const predicates = filter.split(/,(?=\s*[<>=!~])/).map(parseCondition);
  return predicates.includes(null) ? null : (value) => predicates.every((predicate) => predicate(value));
}

function parseCondition(condition) {
  const [, operator = "=", operand] = condition.match(/^\s*(<=|>=|!=|==|[<>=~])?\s*(.*?)\s*$/);
  if (!operand) return () => true;
  const [number, text] = [Number(operand), operand.toLowerCase()];
  if (operator === "~") return (value) => formatCell(value).toLowerCase().includes(text);
  if (operator in ORDERINGS) {
    return Number.isNaN(number) ? null : (value) => typeof value === "number" && ORDERINGS[operator](value, number);
  }
  // A number matches its exact value, and the rounded one that the table shows.
  const isEqual = (value) =>
    typeof value === "number" ? [value, Number(formatCell(value))].includes(number) : formatCell(value).toLowerCase() === text;
  return (value) => isEqual(value) !== (operator === "!=");
}
