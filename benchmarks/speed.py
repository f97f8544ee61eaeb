"""Times each feature through each interface, at two sizes of each shape of archive."""

import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch

from benchmarks import harness
from benchmarks.harness import measure_median_ms, run_earmark
from benchmarks.report import print_table
from benchmarks.synthetic import Synthesiser
from earmark.api import Archive, Filter, NewRecording
from earmark.index import Index
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.matching.batch import Batch
from earmark.index.model.weights import Model, read_default_model
from earmark.index.sources.windows import split_windows

_FILE_COUNTS, _HOURS = (5_000, 50_000), (2.4, 24)
_INTERFACES = "embedded", "gRPC", "CLI"
# By name: the number of timed runs, the call, and the equivalent command's arguments.
type Features = dict[str, tuple[int, Callable[[Archive], object], Sequence[str | Path]]]


def run_benchmark(corpus: Path, index: Path) -> None:
    """Time many short files, one long file, each file format, and whole processes."""
    synthesiser = Synthesiser(corpus / "library", np.random.default_rng(7))
    for title, sizes, write in (
        ("Files of 3 s", _FILE_COUNTS, _write_short_files),
        ("One file, hours", _HOURS, _write_long_file),
    ):
        columns = [
            column for size in sizes for column in _measure_interfaces(synthesiser, size, write)
        ]
        headers = [f"{size:,}, {interface}" for size in sizes for interface in _INTERFACES]
        rows = ([name, *(column.get(name) for column in columns)] for name in columns[-1])
        print_table(f"Every feature: {title}", ["ms", *headers], rows)
    _measure_formats(corpus)
    _measure_processes(corpus, index)


def _measure_processes(corpus: Path, index: Path) -> None:
    clip = harness.load_queries(corpus, seconds=5)[0]["path"]
    with harness.serve_index(index) as client:
        commands = [
            ("`earmark --help`", ["--help"]),
            ("`earmark search --server`", ["search", clip, "--server", client.address]),
            (
                "`earmark search --index`, which imports torch",
                ["search", clip, "--index", index],
            ),
        ]
        lines = [
            [name, measure_median_ms(partial(run_earmark, *arguments), 7)]
            for name, arguments in commands
        ]
    lines.append(
        ["The embeddings of 5 s on one core, spectra included", _measure_embedding_ms(clip)]
    )
    print_table("Whole processes, and embeddings", ["", "Median ms"], lines)


def _write_short_files(synthesiser: Synthesiser, count: float, directory: Path) -> Path:
    for file_index in range(int(count)):
        soundfile.write(
            directory / f"{file_index}.wav", synthesiser.generate_speech(3).clip(-1, 1), SAMPLE_RATE
        )
    return directory / "0.wav"


def _write_long_file(synthesiser: Synthesiser, hours: float, directory: Path) -> Path:
    with soundfile.SoundFile(directory / "0.wav", "w", SAMPLE_RATE, 1, "PCM_16") as file:
        for chunk_index in range(round(hours * 120)):
            samples = (
                synthesiser.mix_voice_over(synthesiser.generate_music(30))
                if chunk_index % 3
                else synthesiser.generate_speech(30)
            )
            file.write(samples.clip(-1, 1))
    return directory / "0.wav"


def _measure_interfaces(
    synthesiser: Synthesiser, size: float, write: Callable[[Synthesiser, float, Path], Path]
) -> list[dict[str, float]]:
    """Return a column for each interface."""
    with tempfile.TemporaryDirectory() as work_directory:
        audio_directory, index, clip, show = (
            Path(work_directory, name) for name in ("audio", "index", "c.wav", "s.wav")
        )
        audio_directory.mkdir()
        first_path = write(synthesiser, size, audio_directory)
        samples = soundfile.read(first_path, 5 * SAMPLE_RATE)[0]
        soundfile.write(clip, samples[: int(2.5 * SAMPLE_RATE)], SAMPLE_RATE)
        soundfile.write(
            show, np.append(samples, synthesiser.generate_speech(60).clip(-1, 1)), SAMPLE_RATE
        )
        files = [NewRecording.of(path, labels={"k": "v"}) for path in audio_directory.iterdir()]
        add_feature: Features = {"Add everything": (0, lambda archive: archive.add_many(files), [])}
        with Index(Path(work_directory, "embedded")) as archive:
            embedded = dict(_time_calls(archive, add_feature))
        with harness.serve_index(Path(work_directory, "served")) as client:
            remote = dict(_time_calls(client, add_feature))
        command_line = {
            name: 1000 * run_earmark("add", audio_directory, "--label", "k=v", "--index", index)
            for name in ("Add everything", "Add everything again")
        }
        shutil.rmtree(audio_directory)
        features = _list_features(clip, show, str(first_path))
        with Index(index) as archive:
            embedded |= _time_calls(archive, features)
        with harness.serve_index(index) as client:
            remote |= _time_calls(client, features)
            for name, (_, _, arguments) in features.items():
                clip.touch()
                command_line[name] = 1000 * run_earmark(*arguments, "--server", client.address)
    return [embedded, remote, command_line]


def _list_features(clip: Path, show: Path, id: str) -> Features:
    label_filter, two_stage_flags = Filter(labels={"k": "v"}), ("--method", "two-stage")
    return {
        "Search": (20, lambda archive: archive.search(clip), ["search", clip]),
        "Search, `two-stage`": (
            9,
            lambda archive: archive.search(clip, method="two-stage"),
            ["search", clip, *two_stage_flags],
        ),
        "Search, one id": (
            20,
            lambda archive: archive.search(clip, filter=Filter([id])),
            ["search", clip, "--only", id],
        ),
        "Search, a label": (
            20,
            lambda archive: archive.search(clip, filter=label_filter),
            ["search", clip, "--label", "k=v"],
        ),
        "`search_all`": (1, lambda archive: list(archive.search_all(clip)), ["search-all", clip]),
        "Sounds-like": (20, lambda archive: archive.similar(clip), ["similar", clip]),
        "Monitor a minute": (2, lambda archive: list(archive.monitor(show)), ["monitor", show]),
        "Cluster, in segments": (
            1,
            lambda archive: archive.cluster(segments=True),
            ["cluster", "--segments"],
        ),
        "List everything": (1, lambda archive: list(archive.list()), ["list"]),
        "Add or replace one": (20, lambda archive: archive.add(clip, replace=True), ["add", clip]),
        "Delete one": (0, lambda archive: archive.delete(str(clip)), ["delete", clip]),
        "Duplicates": (0, lambda archive: archive.duplicates(), ["duplicates"]),
    }


def _time_calls(archive: Archive, features: Features) -> Iterator[tuple[str, float]]:
    """Yield each feature's milliseconds. With a run count of 0, it is timed once, cold."""
    for name, (run_count, call, _) in features.items():
        start_time = time.perf_counter()
        call(archive)
        first_call_ms = 1000 * (time.perf_counter() - start_time)
        yield (
            name,
            measure_median_ms(partial(call, archive), run_count, warm=False)
            if run_count
            else first_call_ms,
        )


def _measure_formats(corpus: Path) -> None:
    """Time adding half an hour of stereo music at 48 kHz, and searching for 5 s of it."""
    source, rows = max((corpus / "library").iterdir(), key=lambda path: path.stat().st_size), []
    with (
        tempfile.TemporaryDirectory() as work_directory,
        harness.serve_index(Path(work_directory, "a")) as client,
    ):
        for suffix in "wav", "mp3", "opus":
            excerpt_path, long_path, clip = (
                Path(work_directory, f"{name}.{suffix}") for name in "owc"
            )
            _run_ffmpeg("-i", source, "-ac", "2", "-ar", "48000", "-t", "180", excerpt_path)
            _run_ffmpeg("-stream_loop", "9", "-i", excerpt_path, "-c", "copy", long_path)
            _run_ffmpeg("-i", excerpt_path, "-ss", "20", "-t", "5", clip)
            with Index(Path(work_directory, suffix)) as index:
                archives = index, client.create_collection(suffix)
                for archive in archives:
                    archive.add(excerpt_path)
                server_flags = "--server", client.address, "--collection", suffix
                search_times = [
                    measure_median_ms(partial(archive.search, clip), 20) for archive in archives
                ]
                search_times.append(1000 * run_earmark("search", clip, *server_flags))
                add_times = [
                    measure_median_ms(partial(archive.add, long_path), 1, warm=False)
                    for archive in archives
                ]
                long_path.touch()
                add_times.append(1000 * run_earmark("add", long_path, *server_flags))
            rows.append(
                [
                    suffix.upper(),
                    *(1800_000 / milliseconds for milliseconds in add_times),
                    *search_times,
                ]
            )
    headers = [
        f"{name}, {interface}"
        for name in ("Add, x real time", "Search, ms")
        for interface in _INTERFACES
    ]
    print_table("Formats", ["", *headers], rows)


def _run_ffmpeg(*arguments: str | Path) -> None:
    subprocess.run(["ffmpeg", "-loglevel", "error", *arguments], check=True)


@torch.inference_mode()
def _measure_embedding_ms(path: Path) -> float:
    model, thread_count = Model.from_bytes(read_default_model()), torch.get_num_threads()
    (window,) = split_windows([harness.read_samples(path)])
    torch.set_num_threads(1)
    median_ms = measure_median_ms(lambda: Batch([window], model), 200)
    torch.set_num_threads(thread_count)
    return median_ms
