// A timeline of each station's occurrences and outages, from the log of `earmark monitor`.

import {
  createButton,
  createElement,
  createNote,
  createPanel,
  createRow,
  createSubmitButton,
  createTable,
  showResult,
} from "./dom.js";
import { formatPercent, formatSeconds } from "./format.js";
import { createField, createFilePicker, createForm } from "./forms.js";
import { createPlayButton, playSpan } from "./player.js";
import { readState } from "./state.js";

const MAX_MARK_COUNT = 2000;
const formatClock = (milliseconds) => new Date(milliseconds).toLocaleString();
const isOutage = (entry) => entry.kind === "outage";
const describeEntry = (entry) => (isOutage(entry) ? `Outage: ${entry.cause}` : entry.id);
const COLUMNS = [
  { title: "Start", render: (entry) => formatClock(entry.start), sortKey: (entry) => entry.start },
  {
    title: "Length",
    render: (entry) => formatSeconds((entry.end - entry.start) / 1000),
    sortKey: (entry) => entry.end - entry.start,
  },
  { title: "Event", isText: true, render: describeEntry, sortKey: describeEntry },
  {
    title: "Played",
    render: (entry) => (isOutage(entry) ? "" : formatPercent(entry.played_fraction)),
  },
  { title: "Reference", render: (entry) => !isOutage(entry) && createPlayButton(entry) },
];

/** Return the final events and outages that have clock times, and the number of other lines. */
async function readLogs(files) {
  const lines = (await Promise.all(files.map((file) => file.text()))).flatMap((text) =>
    text.split("\n"),
  );
  const entries = new Map();
  let skippedCount = 0;
  for (const line of lines.filter((line) => line.trim())) {
    try {
      const entry = JSON.parse(line);
      const [start, end] = [entry.query_start_time, entry.query_end_time].map(Date.parse);
      if (!(start <= end) || !["final", "outage"].includes(entry.kind ?? "final")) skippedCount++;
      else entries.set(entry.event_id, { ...entry, start, end });
    } catch {
      skippedCount++;
    }
  }
  return { entries: [...entries.values()].sort((a, b) => a.start - b.start), skippedCount };
}

function createStation(name, entries, start, end) {
  const toPercent = (milliseconds) => `${(100 * milliseconds) / (end - start || 1)}%`;
  const createMark = (entry) => {
    const [left, right] = [Math.max(entry.start, start), Math.min(entry.end, end)];
    const title = `${describeEntry(entry)}, ${formatClock(entry.start)}`;
    const style = { left: toPercent(left - start), width: toPercent(right - left) };
    // The table is the keyboard's way to the same entries.
    return createButton("", () => isOutage(entry) || playSpan(entry), {
      title,
      style,
      tabindex: -1,
      class: isOutage(entry) && "outage",
    });
  };
  const outages = entries.filter(isOutage);
  const outageSeconds = outages.reduce((sum, entry) => sum + (entry.end - entry.start) / 1000, 0);
  const summary = `Occurrences: ${entries.length - outages.length}. Outages: ${outages.length}, for ${formatSeconds(outageSeconds)}.`;
  return createPanel(
    null,
    createElement("h3", {}, name),
    entries.length > MAX_MARK_COUNT
      ? createNote("There are too many entries to draw: choose a shorter period.")
      : createElement("div", { class: "timeline" }, entries.map(createMark)),
    createElement(
      "div",
      { class: "axis" },
      [start, end].map((time) => createElement("span", {}, formatClock(time))),
    ),
    createElement(
      "details",
      {},
      createElement("summary", {}, summary),
      createTable(COLUMNS, entries),
    ),
  );
}

export function createMonitorScreen(screenSignal) {
  let logFiles = [];
  const results = createElement("div");

  async function loadTimeline() {
    if (!logFiles.length)
      return createNote(
        "Choose a log of earmark monitor. It is read in this browser, and not uploaded.",
      );
    const { entries, skippedCount } = await readLogs(logFiles);
    if (!entries.length)
      throw new Error("The file has no JSON line with an event's or an outage's clock times.");
    const start = Date.parse(readState().get("since")) || entries[0].start;
    const end =
      Date.parse(readState().get("until")) ||
      entries.reduce((last, entry) => Math.max(last, entry.end), start);
    const stations = Map.groupBy(
      entries.filter((entry) => entry.end >= start && entry.start <= end),
      (entry) => entry.stream_id || "Stream",
    );
    return [
      createNote(
        stations.size
          ? "Solid marks are occurrences, and hatched marks are outages."
          : "Nothing was logged in that period.",
      ),
      ...[...stations.keys()]
        .sort()
        .map((name) => createStation(name, stations.get(name), start, end)),
      skippedCount > 0 &&
        createNote(`Lines that are neither final events nor outages: ${skippedCount}.`),
    ];
  }

  const showTimeline = () => showResult(results, "Reading the log…", loadTimeline, screenSignal);
  const selectLogs = (files) => {
    logFiles = files;
    form.requestSubmit();
  };
  const form = createForm(
    showTimeline,
    createFilePicker("The monitor's log", selectLogs, { multiple: true }),
    createRow(
      createField("Since (local time)", "since", { type: "datetime-local" }),
      createField("Until (local time)", "until", { type: "datetime-local" }),
      createSubmitButton("Show"),
    ),
  );
  showTimeline();
  return [createPanel("What aired, and when was a station not received?", form), results];
}
