// The page's state is the URL's fragment, which the browser sends to no server.

export function readState() {
  return new URLSearchParams(location.hash.slice(1));
}

export function getCollection() {
  return readState().get("collection") ?? "default";
}

/** Return the fragment with some values changed. An empty value removes its key. */
export function createFragment(changes, state = readState()) {
  for (const [name, value] of Object.entries(changes)) {
    if (value) state.set(name, value);
    else state.delete(name);
  }
  return `#${state}`;
}

/** Record a change that the current screen already shows. */
export function saveState(changes) {
  const fragment = createFragment(changes);
  if (fragment !== location.hash) history.pushState(null, "", fragment);
}
