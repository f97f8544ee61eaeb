"""Build a test set of real re-recordings from published pairs of a source and its capture.

    python -m benchmarks.make_real CLONES CORPUS OUT

CLONES holds each GitHub repository of `DATASETS` as OWNER+NAME/repo. CORPUS, from make_corpus,
supplies its library as distractors. It needs git and ffmpeg. OUT has the layout of a corpus.

No fingerprinter takes part: offsets come from whitened cross-correlation, and a clip's `evidence`
is its correlation peak there, in standard deviations. The audio is third parties', much of it
with no licence to redistribute: measure with it, train on none, and commit none.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.fft import irfft, next_fast_len, rfft

from benchmarks.make_corpus import ABSENT_EVERY, QUERY_SECONDS, Signal, write_audio
from benchmarks.score import Row

SAMPLE_RATE = 16000
# The lowest correlation peak for a pair's offset, and for a clip at that offset.
MIN_PAIR_EVIDENCE, MIN_CLIP_EVIDENCE = 8, 4
# Only music datasets this large have sources held out. The speech datasets reuse sentences.
MIN_SOURCES_TO_HOLD_OUT = 15
_LEVEL_FRAME_SAMPLES = 512


class Dataset(NamedTuple):
    """The pairs of a source and its captures in one repository."""

    condition: str
    audio_class: str
    repository: str
    capture_pattern: str  # Matches the path of a capture.
    source_template: str  # Expands that match to the path of its source.
    max_clips: int  # Of each length, from one capture.
    has_variable_delay: bool = False  # If so, each clip is located separately.


_KALMAN = "changxuding/Subband_Kalman_AEC"
DATASETS = (
    Dataset("noisy", "music", "davyker/audio-fingerprinting",
            r"query_recordings/(.*[02468])-snippet.*", r"database_recordings/\1.wav", 1),
    Dataset("outdoor", "music", "Lutu-gl/AudioID-Retrieval",
            r"queries/mobile_output/(.*)_mobile.wav", r"queries/cut_output/\1.wav", 2),
    Dataset("devices", "music", _KALMAN, r"(.*respeaker.*)/echo.wav", r"\1/far.wav", 5),
    Dataset("devices", "speech", _KALMAN, r"(.*AecSamples.*)_near.wav", r"\1_far.wav", 5),
    Dataset("crosstalk", "speech", _KALMAN, r"(.*double_real.*)_mic.wav", r"\1_lpb.wav", 4),
    Dataset("crosstalk", "speech", "fjiang9/NKF-AEC",
            r"(demo/test_wavs/blind.*)_mic.wav", r"\1_lpb.wav", 4),
    Dataset("voip", "speech", "dennisguse/ITU-T_pesq",
            r"conform/dg(\d+).wav", r"conform/or\1.wav", 2, has_variable_delay=True),
)  # fmt: skip


class Clip(NamedTuple):
    """An excerpt of a capture, and its position in the source."""

    samples: Signal
    source_start: int  # In samples.
    evidence: float


def run_git(clones: Path, repository: str, *arguments: str) -> bytes:
    """Run git in the clone of `repository`, and return its output."""
    directory = clones / repository.replace("/", "+") / "repo"
    return subprocess.check_output(["git", "-C", directory, *arguments])


def list_captures(clones: Path, dataset: Dataset) -> dict[str, list[str]]:
    """Map the path of each source to the paths of its captures."""
    paths = run_git(clones, dataset.repository, "ls-tree", "-r", "--name-only", "HEAD").decode()
    captures = defaultdict(list)
    for path in paths.splitlines():
        if match := re.fullmatch(dataset.capture_pattern, path):
            captures[match.expand(dataset.source_template)].append(path)
    return captures


def load_audio(clones: Path, repository: str, path: str) -> Signal:
    """Decode a committed file to mono float32 at `SAMPLE_RATE`."""
    with tempfile.NamedTemporaryFile(suffix=Path(path).suffix) as file:
        Path(file.name).write_bytes(run_git(clones, repository, "show", f"HEAD:{path}"))
        command = ["ffmpeg", "-v", "error", "-i", file.name]
        command += ["-ac", "1", "-ar", str(SAMPLE_RATE), "-f", "f32le", "-"]
        return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, "f4")


def locate_capture(
    source: Signal, capture: Signal, expected_start: int | None = None, radius_seconds: float = 0
) -> tuple[int, float]:
    """Return the sample of `source` at which `capture` starts, and the height of that peak."""
    size = next_fast_len(len(source) + len(capture), real=True)
    cross_spectrum = rfft(source, size) * rfft(capture, size).conj()
    frequencies_hz = np.arange(len(cross_spectrum)) * SAMPLE_RATE / size
    cross_spectrum *= ((frequencies_hz > 150) & (frequencies_hz < 3600)) / (
        np.abs(cross_spectrum) + 1e-12
    )
    peaks = np.abs(irfft(cross_spectrum, size))
    lags = np.arange(size)
    lags[len(source) :] -= size
    is_allowed = (
        expected_start is None or np.abs(lags - expected_start) <= radius_seconds * SAMPLE_RATE
    )
    best_index = np.argmax(peaks * is_allowed)
    return int(lags[best_index]), float(peaks[best_index] / (np.sqrt(np.mean(peaks**2)) + 1e-12))


def compute_levels(samples: Signal) -> Signal:
    """Return the RMS of each whole frame."""
    whole_frames = samples[: len(samples) - len(samples) % _LEVEL_FRAME_SAMPLES]
    return np.sqrt(np.mean(whole_frames.reshape(-1, _LEVEL_FRAME_SAMPLES) ** 2, axis=1))


def cut_clips(
    source: Signal, capture: Signal, offset: int, length: int, has_variable_delay: bool
) -> Iterator[Clip]:
    """Yield disjoint, audible clips of `length` samples. `capture` starts at sample `offset`."""
    min_level = np.percentile(compute_levels(source), 95) / 20
    position, half_length = max(0, -offset), length // 2
    radius_seconds = 3 if has_variable_delay else 0.02
    while position + length <= len(capture):
        clip = capture[position : position + length]
        start, evidence = locate_capture(source, clip, position + offset, radius_seconds)
        is_usable = (
            0 <= start <= len(source) - length
            and evidence >= MIN_CLIP_EVIDENCE
            and np.mean(compute_levels(source[start : start + length]) > min_level) >= 0.5
        )
        if is_usable and has_variable_delay:
            starts = (
                locate_capture(source, clip[n : n + half_length])[0] - n for n in (0, half_length)
            )
            is_usable = all(abs(half_start - start) < 0.2 * SAMPLE_RATE for half_start in starts)
        if is_usable:
            yield Clip(clip, start, evidence)
        position += length if is_usable else SAMPLE_RATE // 2


def sample_clips(
    rng: Generator, clones: Path, dataset: Dataset, source: Signal, capture_path: str
) -> Iterator[Clip]:
    """Yield up to `dataset.max_clips` random clips of each length from one capture."""
    capture = load_audio(clones, dataset.repository, capture_path)
    hint = re.search(r"snippet-10-(\d+)", capture_path)  # The name gives the offset within 2 s.
    expected_start = int(hint[1]) * SAMPLE_RATE if hint else None
    offset, evidence = locate_capture(source, capture, expected_start, 3)
    if evidence < MIN_PAIR_EVIDENCE:
        print(f"skipped, with no reliable offset: {dataset.repository}:{capture_path}")
        return
    for seconds in QUERY_SECONDS:
        length = seconds * SAMPLE_RATE
        clips = list(cut_clips(source, capture, offset, length, dataset.has_variable_delay))
        yield from (clips[n] for n in sorted(rng.permutation(len(clips))[: dataset.max_clips]))


def build_set(clones: Path, corpus: Path, output_directory: Path) -> None:
    """Write the real set to `output_directory`."""
    rows, rng = list[Row](), np.random.default_rng(0)
    (output_directory / "library").mkdir(parents=True)
    for path in (corpus / "library").iterdir():
        (output_directory / "library" / path.name).symlink_to(path.resolve())
    for dataset_index, dataset in enumerate(DATASETS):
        captures = list_captures(clones, dataset)
        has_held_out = dataset.audio_class == "music" and len(captures) >= MIN_SOURCES_TO_HOLD_OUT
        for ordinal, (source_path, capture_paths) in enumerate(captures.items(), 1):
            split = "absent" if has_held_out and ordinal % ABSENT_EVERY == 0 else "library"
            name = f"{dataset.audio_class}_{dataset.condition}_{dataset_index:02}{ordinal:03}.wav"
            source = load_audio(clones, dataset.repository, source_path)
            write_audio(output_directory / split / name, source, SAMPLE_RATE)
            for capture_path in capture_paths:
                for clip in sample_clips(rng, clones, dataset, source, capture_path):
                    query = f"{len(rows):05}.wav"
                    write_audio(output_directory / "queries" / query, clip.samples, SAMPLE_RATE)
                    rows.append({
                        "query": query, "kind": dataset.audio_class,
                        "seconds": len(clip.samples) // SAMPLE_RATE,
                        "condition": dataset.condition, "folder": split, "file": name,
                        "start": clip.source_start / SAMPLE_RATE,
                        "evidence": round(clip.evidence, 1),
                        "from": f"{dataset.repository}:{capture_path}",
                    })  # fmt: skip
    (output_directory / "queries.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    """Build the real set."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in "clones", "corpus", "out":
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    build_set(arguments.clones, arguments.corpus, arguments.out)


if __name__ == "__main__":
    main()
