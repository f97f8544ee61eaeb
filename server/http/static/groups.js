// The screens of duplicates and clusters.

import { getCollectionPath, requestJson, requestLines } from "./api.js";
import {
  createElement,
  createNote,
  createPanel,
  createRow,
  createSubmitButton,
  createTable,
  showResult,
} from "./dom.js";
import { formatSeconds, formatSpan } from "./format.js";
import { createField, createFilterFields, createForm, createSelect, readFilter } from "./forms.js";
import { createPlayButton, playSpan } from "./player.js";
import { readState } from "./state.js";

const MAX_POINT_COUNT = 5000;
const SEGMENT_COLUMNS = [
  { title: "Recording", isText: true, render: (segment) => segment.id },
  { title: "Span", render: formatSpan },
  { title: "Listen", render: createPlayButton },
];

/** The work is costly, so it starts by itself only if the URL records that it was submitted. */
function createGroupScreen(title, submitText, fields, loadGroups, screenSignal) {
  const results = createElement("div", {}, createNote("Nothing has been computed yet."));
  const showGroups = () =>
    showResult(results, "Comparing the recordings…", loadGroups, screenSignal);
  const marker = createElement("input", { type: "hidden", name: "submitted", value: "true" });
  if (readState().has("submitted")) showGroups();
  return [
    createPanel(
      title,
      createForm(
        showGroups,
        createFilterFields(),
        createRow(fields, createSubmitButton(submitText)),
        marker,
      ),
    ),
    results,
  ];
}

/** A group's table is built when it is opened. */
function createGroupList(groups, createTitle) {
  const createDetails = (group) => {
    const ontoggle = () =>
      details.childElementCount < 2 && details.append(createTable(SEGMENT_COLUMNS, group.segments));
    const details = createElement(
      "details",
      { ontoggle, open: group === groups[0] },
      createElement("summary", {}, createTitle(group)),
    );
    return details;
  };
  return createTable(
    [{ title: `Groups: ${groups.length}`, isText: true, render: createDetails }],
    groups,
  );
}

export function createDuplicatesScreen(screenSignal) {
  async function loadGroups(signal) {
    const query = { ...readFilter(), min_seconds: readState().get("min_seconds") };
    const groups = await requestLines("POST", getCollectionPath("duplicates"), { query, signal });
    if (!groups.length) return createNote("No recordings share audio.");
    return createPanel(
      null,
      createGroupList(
        groups,
        (group) => `${group.segments.length} copies of ${formatSeconds(group.duration_seconds)}`,
      ),
    );
  }
  const fields = [
    createField("Shortest span (s)", "min_seconds", {
      type: "number",
      min: 0,
      step: "any",
      placeholder: 2,
    }),
  ];
  return createGroupScreen(
    "Which recordings share audio?",
    "Find duplicates",
    fields,
    loadGroups,
    screenSignal,
  );
}

function createScatterPlot(clusters) {
  const allPoints = clusters.flatMap((cluster) =>
    cluster.points.map((point, index) => ({ ...point, cluster, segment: cluster.segments[index] })),
  );
  const stride = Math.ceil(allPoints.length / MAX_POINT_COUNT);
  const points = allPoints.filter((_, index) => index % stride === 0);
  const createScale = (axis, size) => {
    const [low, high] = [Math.min, Math.max].map((extreme) =>
      extreme(...points.map((point) => point[axis])),
    );
    return (point) => 15 + (size - 30) * (high > low ? (point[axis] - low) / (high - low) : 0.5);
  };
  const [scaleX, scaleY] = [createScale("x", 800), createScale("y", 400)];
  // The plot is one tab stop, and the arrow keys move between its points.
  const circles = points.map((point, index) => {
    const onkeydown = (event) => {
      const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
      if (step) circles.at((index + step) % circles.length).focus();
      else if (["Enter", " "].includes(event.key)) playSpan(point.segment);
      else return;
      event.preventDefault();
    };
    const attributes = {
      cx: scaleX(point),
      cy: 400 - scaleY(point),
      r: points.length > 500 ? 3 : 7,
      fill: point.cluster.colour,
    };
    const handlers = {
      role: "button",
      tabindex: index ? -1 : 0,
      onkeydown,
      onclick: () => playSpan(point.segment),
    };
    return createElement(
      "circle",
      { ...attributes, ...handlers },
      createElement("title", {}, `${point.segment.id} (${point.cluster.title})`),
    );
  });
  const note = createNote(
    `Select a point to play it.${stride > 1 ? ` One point in ${stride} is drawn.` : ""}`,
  );
  return [
    createElement(
      "svg",
      { class: "scatter", viewBox: "0 0 800 400", role: "group", "aria-label": "Scatter plot" },
      circles,
    ),
    note,
  ];
}

export function createClustersScreen(screenSignal) {
  async function loadGroups(signal) {
    const options = Object.fromEntries(
      ["features", "segments", "detail"].map((name) => [name, readState().get(name)]),
    );
    const query = { ...readFilter(), ...options, points: true };
    const { clusters } = await requestJson("POST", getCollectionPath("cluster"), { query, signal });
    if (!clusters.length) return createNote("No recordings to group.");
    clusters.forEach((cluster, index) => {
      cluster.title = cluster.singletons ? "singletons" : `${index + 1} ${cluster.name}`.trim();
      cluster.colour = cluster.singletons ? "#888" : `oklch(0.62 0.16 ${250 + 137.5 * index})`;
    });
    const createTitle = ({ title, colour, size, duration_seconds }) => [
      createElement("span", { style: { color: colour } }, "● "),
      `${title}: ${size} members, ${formatSeconds(duration_seconds)}`,
    ];
    return createPanel(null, createScatterPlot(clusters), createGroupList(clusters, createTitle));
  }
  const fields = [
    createSelect("Features", "features", {
      broadcast: "Broadcast",
      timbre: "Timbre",
      wavelet: "Wavelet",
    }),
    createSelect("Members", "segments", { "": "Recordings", true: "Segments" }),
    createField("Detail", "detail", {
      type: "number",
      min: 0.01,
      max: 100,
      step: "any",
      placeholder: 1,
    }),
  ];
  return createGroupScreen(
    "Which groups does the archive fall into?",
    "Find clusters",
    fields,
    loadGroups,
    screenSignal,
  );
}
