// A clip and its match on one time axis. Both play together, and one of them is audible.

import { requestExcerpt } from "./api.js";
import { createButton, createElement, createErrorNote, createNote, createRow } from "./dom.js";
import { formatSpan } from "./format.js";
import WaveSurfer from "./vendor/wavesurfer-8.1.7.js";

const MARGIN_SECONDS = 2;
const MAX_SECONDS = 60;
const SAMPLE_RATE = 32_000;

async function decodeAudio(blob) {
  return new OfflineAudioContext(1, 1, SAMPLE_RATE).decodeAudioData(await blob.arrayBuffer());
}

/** Mix `buffer` to mono, on an axis of `seconds` that starts at its `startSeconds`. */
function renderOnAxis(buffer, startSeconds, seconds, playbackRate = 1) {
  const context = new OfflineAudioContext(1, Math.ceil(seconds * SAMPLE_RATE), SAMPLE_RATE);
  const source = new AudioBufferSourceNode(context, { buffer, playbackRate });
  source.connect(context.destination);
  source.start(Math.max(0, -startSeconds / playbackRate), Math.max(0, startSeconds));
  return context.startRendering();
}

async function loadTracks(clipFile, match, signal) {
  const clip = await decodeAudio(clipFile).catch(() => {
    return new Error("This browser can't decode the clip, so only the match is shown.");
  });
  const matchedSeconds = match.query_end_seconds - match.query_start_seconds;
  const isShort = clip.duration <= MAX_SECONDS - 2 * MARGIN_SECONDS;
  const axisStart = (isShort ? 0 : match.query_start_seconds) - MARGIN_SECONDS;
  const seconds = Math.min(
    MAX_SECONDS,
    (isShort ? clip.duration : matchedSeconds) + 2 * MARGIN_SECONDS,
  );
  // A change of speed is undone, so that the waveforms stay aligned. A cut pause is not.
  const lengthRatio = (match.end_seconds - match.start_seconds) / matchedSeconds;
  const rate = Math.abs(lengthRatio - 1) < 0.12 ? lengthRatio : 1;
  const sourceStart = match.start_seconds + (axisStart - match.query_start_seconds) * rate;
  const span = {
    ...match,
    start_seconds: Math.max(0, sourceStart),
    end_seconds: sourceStart + seconds * rate,
  };
  const buffers = await Promise.all([
    clip instanceof Error ? clip : renderOnAxis(clip, axisStart, seconds),
    requestExcerpt(span, signal)
      .then(decodeAudio)
      .then((excerpt) => renderOnAxis(excerpt, Math.min(0, sourceStart), seconds, rate))
      .catch((error) => error),
  ]);
  return { buffers, seconds, matchedStart: match.query_start_seconds - axisStart, matchedSeconds };
}

/** Return the elements of the comparison. It stops playing when `signal` is aborted. */
export async function createComparison(clipFile, match, signal) {
  const { buffers, seconds, matchedStart, matchedSeconds } = await loadTracks(
    clipFile,
    match,
    signal,
  );
  signal.throwIfAborted();
  const context = new AudioContext();
  const clipSpan = {
    start_seconds: match.query_start_seconds,
    end_seconds: match.query_end_seconds,
  };
  const titles = [
    `Clip: ${clipFile.name}, ${formatSpan(clipSpan)}`,
    `Match: ${match.id}, ${formatSpan(match)}`,
  ];
  let [sources, position, startTime] = [[], 0, 0];

  const tracks = buffers.map((buffer, index) => {
    if (buffer instanceof Error) return { element: createErrorNote(buffer) };
    const style = {
      left: `${(100 * matchedStart) / seconds}%`,
      width: `${(100 * matchedSeconds) / seconds}%`,
    };
    const element = createElement(
      "div",
      { class: "waveform" },
      createElement("div", { class: "matched-span", style }),
    );
    const waveform = WaveSurfer.create({
      container: element,
      peaks: [buffer.getChannelData(0)],
      duration: seconds,
      height: 90,
      normalize: true,
      waveColor: "#7d879b",
      progressColor: "#2f86e0",
      cursorColor: "#2f86e0",
      cspNonce: document.querySelector("script").nonce,
    });
    waveform.on("interaction", (time) => setPlayback(sources.length > 0, time));
    const gain = new GainNode(context);
    gain.connect(context.destination);
    const button = createButton(index ? "Hear the match" : "Hear the clip", () =>
      selectTrack(index),
    );
    return { element, waveform, buffer, gain, button };
  });
  const playable = tracks.filter((track) => track.buffer);
  const playButton = createButton("Play", () => setPlayback(!sources.length, getPosition()), {
    disabled: !playable.length,
  });
  const slider = createElement("input", {
    type: "range",
    min: 0,
    max: seconds,
    step: 0.1,
    value: 0,
    "aria-label": "Position",
    oninput: () => setPlayback(sources.length > 0, slider.valueAsNumber),
  });

  function getPosition() {
    return position + (sources.length ? context.currentTime - startTime : 0);
  }

  function selectTrack(index) {
    for (const track of playable) {
      const isAudible = track === tracks[index];
      track.gain.gain.setTargetAtTime(Number(isAudible), context.currentTime, 0.004);
      track.button.ariaPressed = isAudible;
      track.element.classList.toggle("audible", isAudible);
    }
  }

  function setPlayback(isPlaying, newPosition) {
    for (const source of sources) source.stop();
    [position, startTime] = [newPosition, context.currentTime];
    sources = (isPlaying ? playable : []).map(({ buffer, gain }) => {
      const source = new AudioBufferSourceNode(context, { buffer });
      source.connect(gain);
      source.start(startTime, position);
      return source;
    });
    if (isPlaying) context.resume();
    playButton.textContent = isPlaying ? "Pause" : "Play";
    drawCursor();
  }

  function drawCursor() {
    slider.value = getPosition();
    for (const { waveform } of playable) waveform.setTime(getPosition());
  }

  const timer = setInterval(() => {
    if (getPosition() >= seconds) setPlayback(false, 0);
    else if (sources.length) drawCursor();
  }, 30);
  signal.addEventListener("abort", () => {
    clearInterval(timer);
    context.close();
    for (const { waveform } of playable) waveform.destroy();
  });
  selectTrack(tracks.indexOf(playable[0]));
  return [
    ...tracks.flatMap(({ element }, index) => [createElement("h3", {}, titles[index]), element]),
    createRow(playButton, ...playable.map(({ button }) => button), slider),
    createNote(
      "The shaded span matched, and the rest did not. Switch between the two while they play.",
    ),
  ];
}
