import { createFormData, getCollectionPath, requestJson } from "./api.js";
import {
  createButton,
  createElement,
  createErrorNote,
  createNote,
  createPanel,
  createRow,
  createSubmitButton,
  createTable,
  openDialog,
  showResult,
} from "./dom.js";
import { formatLabels, formatSeconds, formatTime } from "./format.js";
import { createFilePicker, createFilterFields, createForm, readFilter } from "./forms.js";
import { createPlayButton } from "./player.js";
import { createFragment, readState } from "./state.js";

const PAGE_SIZE = 50;

/** Send only what the user changed, so that another caller's update isn't overwritten. */
async function editLabels({ id, labels }) {
  const path = getCollectionPath("recording");
  const rows = [];
  const container = createElement("div");
  const addRow = (original = ["", ""]) => {
    const inputs = original.map((value, index) =>
      createElement("input", { value, size: 14, "aria-label": index ? "Value" : "Key" }),
    );
    rows.push({ original, inputs, initial: inputs.map((input) => input.value) });
    container.append(createRow(inputs));
  };
  for (const pair of [...Object.entries(labels), undefined]) addRow(pair);
  const note = createNote(`${id}. Clear a key to remove its label.`);
  if (
    !(await openDialog(
      "Edit labels",
      "Save",
      note,
      container,
      createButton("Add a label", () => addRow()),
    ))
  )
    return;
  const changed = rows.filter(({ inputs, initial }) =>
    inputs.some((input, index) => input.value !== initial[index]),
  );
  const json = {
    labels: Object.fromEntries(
      changed.map(({ inputs }) => inputs.map((input) => input.value)).filter(([key]) => key),
    ),
    remove_labels: changed.map(({ original }) => original[0]).filter(Boolean),
  };
  await requestJson("PATCH", path, { query: { id }, json });
}

async function deleteRecording({ id }) {
  const path = getCollectionPath("recording");
  const note = createNote(`${id} is removed from the index. Its audio file is not deleted.`);
  if (await openDialog("Delete this recording?", "Delete", note)) {
    await requestJson("DELETE", path, { query: { id } });
  }
}

export function createRecordingsScreen(screenSignal) {
  const [results, uploads, errors] = [
    createElement("div"),
    createElement("div"),
    createElement("div"),
  ];
  const showPage = () => showResult(results, "Loading…", loadPage, screenSignal);

  function createActionButton(text, action, recording, className) {
    const runAction = () => {
      errors.replaceChildren();
      action(recording).then(showPage, (error) => errors.replaceChildren(createErrorNote(error)));
    };
    return createButton(text, runAction, {
      class: className,
      "aria-label": `${text} ${recording.id}`,
    });
  }

  async function loadPage(signal) {
    const pageToken = readState().get("page");
    const query = { ...readFilter(), page_size: PAGE_SIZE, page_token: pageToken };
    const page = await requestJson("GET", getCollectionPath("recordings"), { query, signal });
    const columns = [
      {
        title: "Recording",
        isText: true,
        render: ({ id, damage }) => [id, damage && createErrorNote({ message: damage })],
      },
      { title: "Length", render: (recording) => formatSeconds(recording.duration_seconds) },
      { title: "Recorded at", render: (recording) => formatTime(recording.recorded_at) },
      { title: "Labels", isText: true, render: (recording) => formatLabels(recording.labels) },
      {
        title: "Actions",
        render: (recording) => [
          createPlayButton({
            id: recording.id,
            start_seconds: 0,
            end_seconds: recording.duration_seconds,
          }),
          createActionButton("Edit", editLabels, recording),
          createActionButton("Delete", deleteRecording, recording, "danger"),
        ],
      },
    ];
    const createPageLink = (text, token) =>
      createElement("a", { href: createFragment({ page: token }) }, text);
    return [
      page.recordings.length
        ? createTable(columns, page.recordings)
        : createNote("No recordings. Upload some, or change the filters."),
      createRow(
        pageToken && createPageLink("First page", ""),
        page.next_page_token && createPageLink("Next page", page.next_page_token),
      ),
    ];
  }

  // Uploads continue if the user opens another screen.
  async function uploadFiles(files) {
    const path = getCollectionPath("recordings");
    const bars = files.map(({ name }) =>
      createElement("progress", { value: 0, "aria-label": name }),
    );
    uploads.replaceChildren(...files.map(({ name }, index) => createRow(name, bars[index])));
    for (const [index, file] of files.entries()) {
      const onProgress = (fraction) => (bars[index].value = fraction);
      const request = requestJson("POST", path, { body: createFormData([file]), onProgress });
      bars[index].replaceWith(
        await request.then(
          () => createElement("span", { class: "played" }, "added"),
          createErrorNote,
        ),
      );
    }
    showPage();
  }

  const resetPage = createElement("input", { type: "hidden", name: "page", value: "" });
  const filters = createFilterFields();
  filters.append(createSubmitButton("Apply"));
  showPage();
  return [
    createPanel(
      "Add recordings",
      createFilePicker("Audio files", uploadFiles, { multiple: true }),
      uploads,
    ),
    createPanel("Recordings", createForm(showPage, filters, resetPage), errors, results),
  ];
}
