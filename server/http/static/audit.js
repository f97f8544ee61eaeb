import { createFormData, getCollectionPath, requestLines } from "./api.js";
import {
  createButton,
  createElement,
  createNote,
  createPanel,
  createRow,
  createSubmitButton,
  createTable,
  downloadFile,
  showResult,
} from "./dom.js";
import { formatCsv, formatLabels, formatPercent, formatSeconds, formatTime } from "./format.js";
import {
  createField,
  createFilePicker,
  createFilterFields,
  createForm,
  readFilter,
} from "./forms.js";
import { createPlayButton } from "./player.js";
import { readState, saveState } from "./state.js";

const CSV_FIELDS = [
  "id",
  "status",
  "reason",
  "recorded_at",
  "coverage",
  "start_seconds",
  "start_time",
  "channel",
  "version",
];
const COLUMNS = [
  { title: "Recording", isText: true, render: (row) => row.id, sortKey: (row) => row.id },
  {
    title: "Status",
    render: (row) => createElement("strong", { class: row.status }, row.status),
    sortKey: (row) => row.status,
  },
  {
    title: "Coverage",
    render: (row) => formatPercent(row.coverage),
    sortKey: (row) => row.coverage,
  },
  {
    title: "Began",
    render: (row) => formatSeconds(row.start_seconds),
    sortKey: (row) => row.start_seconds ?? Infinity,
  },
  {
    title: "Recorded at",
    render: (row) => formatTime(row.recorded_at),
    sortKey: (row) => Date.parse(row.recorded_at) || 0,
  },
  {
    title: "Labels",
    isText: true,
    render: (row) => formatLabels(row.labels),
    sortKey: (row) => formatLabels(row.labels),
  },
  { title: "Reason", isText: true, render: (row) => row.reason },
  {
    title: "Listen",
    render: (row) =>
      createPlayButton({ ...row, start_seconds: Math.max(0, (row.start_seconds ?? 0) - 1) }),
  },
];

function downloadCsv(rows) {
  const keys = [...new Set(rows.flatMap((row) => Object.keys(row.labels)))].sort();
  const getLabel = (row, key) => (Object.hasOwn(row.labels, key) ? row.labels[key] : null);
  const lines = rows.map((row) => [
    ...CSV_FIELDS.map((name) => row[name]),
    ...keys.map((key) => getLabel(row, key)),
  ]);
  const header = [...CSV_FIELDS, ...keys.map((key) => `label:${key}`)];
  downloadFile("audit.csv", new Blob([formatCsv([header, ...lines])], { type: "text/csv" }));
}

export function createAuditScreen(screenSignal) {
  let versions = [];
  const results = createElement("div");

  async function loadReport(signal) {
    if (!versions.length)
      return createNote("Choose the clip that each recording should have played.");
    const state = readState();
    const query = {
      ...readFilter(),
      within_seconds: state.get("within_seconds"),
      min_coverage: state.get("min_coverage"),
    };
    const rows = await requestLines("POST", getCollectionPath("audit"), {
      query,
      body: createFormData(versions),
      signal,
    });
    const totals = Object.entries(rows.pop().totals).map(([status, count]) =>
      createElement("strong", { class: status }, `${count} ${status}`),
    );
    const table = createTable(COLUMNS, rows, {
      sort: state.get("sort") ?? "",
      onSort: (sort) => saveState({ sort }),
    });
    return createPanel(
      "Report",
      createRow(totals),
      table,
      createRow(createButton("Download CSV", () => downloadCsv(rows))),
    );
  }

  const runAudit = () => showResult(results, "Checking every recording…", loadReport, screenSignal);
  const form = createForm(
    runAudit,
    createFilePicker("The accepted versions of the clip", (files) => (versions = files), {
      multiple: true,
    }),
    createFilterFields(),
    createRow(
      createField("Within the first (s)", "within_seconds", {
        type: "number",
        min: 0,
        step: "any",
      }),
      createField("Minimum coverage", "min_coverage", {
        type: "number",
        min: 0,
        max: 1,
        step: "any",
        placeholder: 0.9,
      }),
      createSubmitButton("Run the audit"),
    ),
  );
  runAudit();
  return [createPanel("Did each recording play this clip?", form), results];
}
