// DOM construction. Strings always become text nodes, so an id or a label is never markup.

const PAGE_ROW_COUNT = 100;

export function createElement(tag, attributes = {}, ...children) {
  const element = ["svg", "circle", "title"].includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null && value !== false)
      element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

export function createButton(text, onclick, attributes = {}) {
  return createElement("button", { type: "button", onclick, ...attributes }, text);
}

export function createSubmitButton(text) {
  return createElement("button", { class: "primary" }, text);
}

export function createRow(...children) {
  return createElement("div", { class: "row" }, ...children);
}

export function createPanel(title, ...children) {
  return createElement(
    "section",
    { class: "panel" },
    title && createElement("h2", {}, title),
    ...children,
  );
}

export function createNote(text) {
  return createElement("p", { class: "muted", role: "status" }, text);
}

export function createErrorNote(error) {
  return createElement("p", { class: "error", role: "alert" }, error.message);
}

const controllers = new WeakMap();

/** Show a loading state in `container`, and then what `load(signal)` returns, or its error. */
export async function showResult(container, loadingText, load, screenSignal) {
  controllers.get(container)?.abort();
  const controller = new AbortController();
  controllers.set(container, controller);
  const signal = AbortSignal.any([controller.signal, screenSignal].filter(Boolean));
  container.replaceChildren(createNote(loadingText));
  const content = await load(signal).catch(createErrorNote);
  if (!signal.aborted) container.replaceChildren(...[content].flat().filter(Boolean));
}

/**
 * Create a table. A column is `{title, render(row), isText?, sortKey?(row)}`.
 * `sort` is a column's title, after "-" for descending order, and `onSort` receives a new one.
 */
export function createTable(columns, rows, { sort = "", onSort } = {}) {
  let visibleCount = PAGE_ROW_COUNT;
  const body = createElement("tbody");
  const showMore = createButton("Show more", () => {
    visibleCount += PAGE_ROW_COUNT;
    renderRows();
  });
  const headers = columns.map(({ title, sortKey }) => {
    const changeSort = () => {
      sort = sort === title ? `-${title}` : title;
      onSort?.(sort);
      renderRows();
    };
    return createElement("th", { scope: "col" }, sortKey ? createButton(title, changeSort) : title);
  });

  function renderRows() {
    const direction = sort.startsWith("-") ? -1 : 1;
    const sortIndex = columns.findIndex(({ title }) => title === sort.replace(/^-/, ""));
    const getKey = columns[sortIndex]?.sortKey;
    const compare = (a, b) => direction * ((getKey(a) > getKey(b)) - (getKey(a) < getKey(b)));
    headers.forEach((header, index) => {
      header.ariaSort = index === sortIndex ? (direction > 0 ? "ascending" : "descending") : null;
    });
    const createCells = (row) =>
      columns.map((column) =>
        createElement("td", { class: column.isText && "text" }, column.render(row)),
      );
    const visibleRows = (getKey ? rows.toSorted(compare) : rows).slice(0, visibleCount);
    body.replaceChildren(...visibleRows.map((row) => createElement("tr", {}, createCells(row))));
    showMore.hidden = rows.length <= visibleCount;
  }

  renderRows();
  const table = createElement(
    "table",
    {},
    createElement("thead", {}, createElement("tr", {}, headers)),
    body,
  );
  return createElement("div", { class: "table-scroller" }, table, showMore);
}

/** Open a modal form. Resolve to its `FormData`, or to null if it is cancelled. */
export function openDialog(title, submitText, ...children) {
  const submit = createElement("button", { class: "primary", value: "submit" }, submitText);
  const cancel = createButton("Cancel", () => dialog.close(), {
    autofocus: submitText === "Delete",
  });
  const form = createElement(
    "form",
    { method: "dialog" },
    createElement("h2", {}, title),
    ...children,
    createRow(submit, cancel),
  );
  const dialog = createElement("dialog", { "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "submit" ? new FormData(form) : null);
    });
  });
}

export function downloadFile(name, blob) {
  const url = URL.createObjectURL(blob);
  createElement("a", { href: url, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}
