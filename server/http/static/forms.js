// Form controls that several screens share. A named control's value is saved in the URL.

import { createButton, createElement, createRow } from "./dom.js";
import { readState, saveState } from "./state.js";

const FILTER_NAMES = ["prefix", "label", "since", "until", "channel"];

export function createField(label, name, { value, ...attributes } = {}) {
  const input = createElement("input", {
    name,
    value: readState().get(name) ?? value,
    ...attributes,
  });
  return createElement("label", {}, label, input);
}

export function createSelect(label, name, choices) {
  const selected = readState().get(name);
  const options = Object.entries(choices).map(([value, text]) =>
    createElement("option", { value, selected: value === selected }, text),
  );
  return createElement("label", {}, label, createElement("select", { name }, options));
}

export function createFilterFields() {
  const labels = createElement(
    "textarea",
    { name: "label", rows: 1, placeholder: "team=sales" },
    readState().get("label"),
  );
  return createElement(
    "details",
    { open: FILTER_NAMES.some((name) => readState().has(name)) },
    createElement("summary", {}, "Filters"),
    createRow(
      createField("Id prefix", "prefix"),
      createElement("label", {}, "Labels, one on each line", labels),
      createField("Since (local time)", "since", { type: "datetime-local" }),
      createField("Until (local time)", "until", { type: "datetime-local" }),
      createField("Channel", "channel", { type: "number", min: 1 }),
    ),
  );
}

/** Return the query parameters for the filter in the URL. */
export function readFilter() {
  const [prefix, label, since, until, channel] = FILTER_NAMES.map((name) => readState().get(name));
  const toUtc = (time) => time && new Date(time).toISOString();
  return {
    prefix,
    label: label?.split(/\r?\n/),
    since: toUtc(since),
    until: toUtc(until),
    channel,
  };
}

/** Create a form that saves its values in the URL, and then calls `onSubmit`. */
export function createForm(onSubmit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    saveState(Object.fromEntries(new FormData(form)));
    onSubmit();
  };
  const form = createElement("form", { onsubmit }, ...children);
  return form;
}

/** Create a file input that also takes dropped files, and with `recordingSignal` the microphone. */
export function createFilePicker(label, onFiles, { multiple = false, recordingSignal } = {}) {
  const input = createElement("input", {
    type: "file",
    multiple,
    onchange: () => input.files.length && onFiles([...input.files]),
  });
  const selectFiles = (files) => {
    const transfer = new DataTransfer();
    for (const file of multiple ? files : files.slice(0, 1)) transfer.items.add(file);
    input.files = transfer.files;
    input.dispatchEvent(new Event("change"));
  };
  const handleDrag = (event) => {
    event.preventDefault();
    zone.classList.toggle("dragging", event.type === "dragover");
    if (event.type === "drop") selectFiles([...event.dataTransfer.files]);
  };
  const zone = createElement(
    "div",
    { class: "drop-zone", ondragover: handleDrag, ondragleave: handleDrag, ondrop: handleDrag },
    createRow(
      createElement("label", {}, `${label}: choose or drop`, input),
      recordingSignal && createRecordButton((file) => selectFiles([file]), recordingSignal),
    ),
  );
  return zone;
}

function createRecordButton(onFile, signal) {
  let recorder;
  const message = createElement("span", { class: "error", role: "alert" });
  const startRecording = async () => {
    if (!navigator.mediaDevices)
      throw new Error("a browser records only over HTTPS or on localhost");
    // Speech enhancement would remove the music that is being searched for.
    const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
    const stream = await navigator.mediaDevices.getUserMedia({ audio });
    recorder = new MediaRecorder(stream);
    recorder.ondataavailable = ({ data }) => {
      for (const track of stream.getTracks()) track.stop();
      button.textContent = "Record";
      if (!signal.aborted) onFile(new File([data], "microphone", { type: data.type }));
    };
    recorder.start();
    [button.textContent, message.textContent] = ["Stop recording", ""];
    if (signal.aborted) recorder.stop();
  };
  const button = createButton("Record", () => {
    if (recorder?.state === "recording") recorder.stop();
    else
      startRecording().catch((error) => (message.textContent = ` Can't record: ${error.message}`));
  });
  signal.addEventListener("abort", () => recorder?.stop());
  return createElement("span", {}, button, message);
}
