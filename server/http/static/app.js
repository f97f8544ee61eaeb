// Shows the screen that the URL names.

import { requestJson } from "./api.js";
import { createAuditScreen } from "./audit.js";
import { createElement, createNote, showResult } from "./dom.js";
import { createClustersScreen, createDuplicatesScreen } from "./groups.js";
import { createMonitorScreen } from "./monitor.js";
import { stopPlaying } from "./player.js";
import { createRecordingsScreen } from "./recordings.js";
import { createSearchScreen } from "./search.js";
import { createFragment, getCollection, readState } from "./state.js";

const SCREENS = new Map([
  ["search", createSearchScreen],
  ["recordings", createRecordingsScreen],
  ["audit", createAuditScreen],
  ["duplicates", createDuplicatesScreen],
  ["clusters", createClustersScreen],
  ["monitor", createMonitorScreen],
]);
const [main, navigation, selector] = ["main", "nav", "#collection"].map((name) =>
  document.querySelector(name),
);
const links = new Map(
  [...SCREENS.keys()].map((name) => [
    name,
    createElement("a", {}, name[0].toUpperCase() + name.slice(1)),
  ]),
);

async function loadScreen(signal) {
  const { results: collections } = await requestJson("GET", "v1/collections", { signal });
  if (!collections.length) return createNote("This token permits no collection that exists.");
  if (
    !readState().has("collection") &&
    !collections.some(({ name, recordings }) => name === "default" && recordings)
  ) {
    const { name } = collections.find(({ recordings }) => recordings) ?? collections[0];
    history.replaceState(null, "", createFragment({ collection: name }));
  }
  const options = collections.map(({ name, recordings }) =>
    createElement("option", { value: name }, `${name} (${recordings.toLocaleString()})`),
  );
  selector.replaceChildren(...options);
  selector.value = getCollection();
  const screen = SCREENS.has(readState().get("screen")) ? readState().get("screen") : "search";
  for (const [name, link] of links) {
    link.href = createFragment(
      { screen: name, collection: getCollection() },
      new URLSearchParams(),
    );
    link.ariaCurrent = name === screen ? "page" : null;
  }
  document.title = `${links.get(screen).textContent} · Earmark`;
  return SCREENS.get(screen)(signal);
}

function showScreen() {
  stopPlaying();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  showResult(main, "Loading…", loadScreen);
}

navigation.append(...links.values());
selector.addEventListener("change", () => {
  location.hash = createFragment({ collection: selector.value, page: "", submitted: "" });
});
addEventListener("hashchange", showScreen);
showScreen();
