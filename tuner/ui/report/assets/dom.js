// Builds elements. Strings become text nodes, so users' text is never parsed as markup.

import { addSelectionListener, selection, selectTrial } from "data.js";

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export function createCard(title, ...children) {
  return createElement("div", { className: "card" }, title && createElement("h3", {}, title), ...children);
}

export function createNote(text, className = "muted") {
  return createElement("p", { className }, text);
}

export function formatCell(value) {
  const isFraction = typeof value === "number" && !Number.isInteger(value);
  return isFraction ? String(Number(value.toPrecision(6))) : String(value ?? "");
}

export function linkToTrial(element, index) {
  element.dataset.index = index;
  element.classList.toggle("selected", index === selection.index);
  element.tabIndex = 0;
  element.onclick = () => selectTrial(index);
  element.onkeydown = (event) => event.key === "Enter" && selectTrial(index);
  return element;
}

export function createTrialRow(index, cells) {
  const row = createElement("tr", {}, cells.map((cell) => createElement("td", {}, formatCell(cell))));
  return linkToTrial(row, index);
}

// `variants` maps the label of each copy button to its text. The first is shown.
export function createCopyBlock(variants, className = "") {
  const block = createElement("pre", { className }, Object.values(variants)[0]);
  const buttons = Object.entries(variants).map(([label, text]) => {
    async function copyText({ target }) {
      block.textContent = text;
      getSelection().selectAllChildren(block); // For Ctrl-C, where the browser denies the clipboard.
      await navigator.clipboard?.writeText(text).then(() => (target.textContent = "Copied"), () => {});
      setTimeout(() => (target.textContent = label), 1200);
    }
    return createElement("button", { onclick: copyText }, label);
  });
  return [block, createElement("div", { className: "controls" }, buttons)];
}

addSelectionListener(() => {
  for (const element of document.querySelectorAll("[data-index]")) {
    element.classList.toggle("selected", Number(element.dataset.index) === selection.index);
  }
});
