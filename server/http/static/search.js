import { createFormData, getCollectionPath, requestJson } from "./api.js";
import { createComparison } from "./comparison.js";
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
import { formatPercent, formatSpan, formatTime } from "./format.js";
import {
  createField,
  createFilePicker,
  createFilterFields,
  createForm,
  readFilter,
} from "./forms.js";
import { readState } from "./state.js";

let clipFile; // It outlives the screen, so that another collection can be searched for it.

export function createSearchScreen(screenSignal) {
  const results = createElement("div");

  async function loadMatches(signal) {
    if (!clipFile) return createNote("Choose, drop or record a clip to find where it occurs.");
    const query = {
      ...readFilter(),
      min_confidence: readState().get("min_confidence"),
      top_k: 100,
    };
    const file = clipFile;
    const result = await requestJson("POST", getCollectionPath("search"), {
      query,
      body: createFormData([file]),
      signal,
    });
    const damageNote =
      result.damage && createNote(`Only part of the clip could be read: ${result.damage}`);
    if (!result.matches.length)
      return [damageNote, createNote(`No recording matches ${file.name}.`)];
    const comparison = createPanel();
    const compareMatch = (match) =>
      showResult(
        comparison,
        "Loading the audio…",
        (signal) => createComparison(file, match, signal),
        signal,
      );
    compareMatch(result.matches[0]);
    const columns = [
      { title: "Recording", isText: true, render: (match) => match.id },
      { title: "Span", render: formatSpan },
      { title: "Time", render: (match) => formatTime(match.start_time) },
      { title: "Confidence", render: (match) => formatPercent(match.confidence) },
      { title: "Listen", render: (match) => createButton("Compare", () => compareMatch(match)) },
    ];
    const title = result.truncated ? "The best 100 matches" : `Matches: ${result.matches.length}`;
    return [damageNote, comparison, createPanel(title, createTable(columns, result.matches))];
  }

  const runSearch = () => showResult(results, "Searching…", loadMatches, screenSignal);
  const selectClip = ([file]) => {
    clipFile = file;
    form.requestSubmit();
  };
  const form = createForm(
    runSearch,
    createFilePicker("A clip", selectClip, { recordingSignal: screenSignal }),
    createFilterFields(),
    createRow(
      createField("Minimum confidence", "min_confidence", {
        type: "number",
        min: 0,
        max: 1,
        step: "any",
        placeholder: 0.5,
      }),
      createSubmitButton("Search"),
    ),
  );
  runSearch();
  return [createPanel("Where does this clip occur?", form), results];
}
