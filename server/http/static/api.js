// Calls to the server. A call that gets status 401 asks for a token, and is sent again.

import { createElement, createNote, openDialog } from "./dom.js";
import { getCollection } from "./state.js";

let tokenPrompt;

export function getCollectionPath(name) {
  return `v1/collections/${encodeURIComponent(getCollection())}/${name}`;
}

async function promptForToken() {
  const wasRefused = sessionStorage.getItem("token") !== null;
  const input = createElement("input", {
    name: "token",
    type: "password",
    required: true,
    pattern: "\\s*[!-~]+\\s*",
  });
  const note = createNote(
    wasRefused ? "The server refused that token." : "It is kept until this tab is closed.",
  );
  const form = await openDialog(
    "This server needs a token",
    "Continue",
    createElement("label", {}, "Token", input),
    note,
  );
  if (!form) throw new Error("The server needs a token. Reload the page to enter one.");
  sessionStorage.setItem("token", form.get("token").trim());
}

// fetch reports no upload progress.
function sendRequest(method, url, { body, json, signal, onProgress }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const request = new XMLHttpRequest();
    const token = sessionStorage.getItem("token");
    request.open(method, url);
    request.responseType = "blob";
    if (token) request.setRequestHeader("Authorization", `Bearer ${token}`);
    if (json) request.setRequestHeader("Content-Type", "application/json");
    request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onerror = () =>
      reject(new Error("The server can't be reached, or its response was cut off."));
    request.onabort = () => reject(new Error("The request was cancelled."));
    signal?.addEventListener("abort", () => request.abort());
    request.send(json ? JSON.stringify(json) : body);
  });
}

/** `options.query` maps names to values or to arrays of them. Empty values are omitted. */
export async function requestBlob(method, path, options = {}) {
  const pairs = Object.entries(options.query ?? {})
    .flatMap(([name, values]) => [values].flat().map((value) => [name, value]))
    .filter(([, value]) => value != null && value !== "");
  while (true) {
    const { status, response } = await sendRequest(
      method,
      `${path}?${new URLSearchParams(pairs)}`,
      options,
    );
    if (status === 200) return response;
    if (status !== 401) {
      const isJson = response.type === "application/json";
      throw new Error(
        isJson ? JSON.parse(await response.text()).error.message : `HTTP status ${status}`,
      );
    }
    await (tokenPrompt ??= promptForToken().finally(() => (tokenPrompt = null)));
  }
}

export async function requestJson(...parameters) {
  return JSON.parse(await (await requestBlob(...parameters)).text());
}

export async function requestLines(...parameters) {
  const text = await (await requestBlob(...parameters)).text();
  return text
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));
}

export function requestExcerpt({ id, start_seconds, end_seconds, channel }, signal) {
  const query = { id, start_seconds, end_seconds, channel };
  return requestBlob("GET", getCollectionPath("excerpt"), { query, signal });
}

export function createFormData(files) {
  const form = new FormData();
  for (const file of files) form.append("file", file);
  return form;
}
