// Plays one span of a recording at a time.

import { requestExcerpt } from "./api.js";
import { createButton, createElement, showResult } from "./dom.js";
import { formatSeconds } from "./format.js";

const MAX_SECONDS = 30;
let closePlayer;

export function stopPlaying() {
  closePlayer?.();
}

export function playSpan({ id, start_seconds, end_seconds = Infinity, channel }) {
  stopPlaying();
  const span = {
    id,
    start_seconds,
    end_seconds: Math.min(end_seconds, start_seconds + MAX_SECONDS),
    channel,
  };
  const [content, controller] = [createElement("div"), new AbortController()];
  const title = createElement("div", {}, `${id}, from ${formatSeconds(start_seconds)}`);
  const toast = createElement(
    "aside",
    { class: "panel toast", "aria-label": "Player" },
    title,
    content,
    createButton("Close", stopPlaying),
  );
  document.body.append(toast);
  closePlayer = () => {
    controller.abort();
    toast.remove();
  };
  const loadAudio = async (signal) => {
    const url = URL.createObjectURL(await requestExcerpt(span, signal));
    controller.signal.addEventListener("abort", () => URL.revokeObjectURL(url));
    return createElement("audio", { src: url, controls: true, autoplay: true });
  };
  showResult(content, "Loading the audio…", loadAudio, controller.signal);
}

export function createPlayButton(span) {
  return createButton("Play", () => playSpan(span), { "aria-label": `Play ${span.id}` });
}
