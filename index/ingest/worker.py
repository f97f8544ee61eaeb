"""Analyses a batch into a segment file, in this process or in a worker."""

import contextlib
import gc
import os
import signal
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from earmark.api.audio import Audio
from earmark.api.cancellation import cancellation_scope, raise_if_cancelled
from earmark.api.errors import EarmarkError, InvalidInputError
from earmark.api.sources import hash_audio
from earmark.index.audio.decode import Decoder
from earmark.index.features.grid import SAMPLE_RATE
from earmark.index.ingest.batch_queue import convert_item_error
from earmark.index.ingest.tracks import TrackWriter
from earmark.index.model.runner import ModelRunner
from earmark.index.runtime.threads import lower_thread_priority
from earmark.index.store.catalogue import translate_storage_errors
from earmark.index.store.recordings import WrittenRecording
from earmark.index.store.segment import (
    SUFFIX,
    SegmentFile,
    SegmentWriter,
    read_file_version,
    remove_segment_files,
)

WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_models: ModelRunner


class Batch(NamedTuple):
    """An uncommitted segment file, if any audio was readable, and each input's outcome."""

    file: SegmentFile | None
    outcomes: list[WrittenRecording | EarmarkError]


class SerialisedBatch(NamedTuple):
    """A `Batch` with the content of its file, for sending to another machine."""

    content: bytes
    outcomes: list[WrittenRecording | EarmarkError]
    split_channels: bool


def serialise_batch(
    audios: Sequence[Audio | EarmarkError], models: ModelRunner, split_channels: bool
) -> SerialisedBatch:
    """As `write_batch`, but return the file's content."""
    with tempfile.TemporaryDirectory(prefix="earmark-") as directory:
        file, outcomes = write_batch(audios, Path(directory), models, split_channels)
        content = Path(directory, file.name + SUFFIX).read_bytes() if file else b""
    return SerialisedBatch(content, outcomes, split_channels)


def write_batch(
    audios: Sequence[Audio | EarmarkError],
    directory: Path,
    models: ModelRunner,
    split_channels: bool,
) -> Batch:
    """Analyse `audios` into one segment file. One audio's failure doesn't affect the others."""

    def try_write(inputs: Sequence[Audio | EarmarkError]) -> Batch | EarmarkError:
        try:
            return _write_segment(inputs, directory, models, split_channels)
        except Exception as error:
            raise_if_cancelled()
            return convert_item_error(error)

    def validate_alone(audio: Audio | EarmarkError) -> Audio | EarmarkError:
        if isinstance(trial := try_write([audio]), EarmarkError):
            return trial
        if trial.file:
            remove_segment_files(directory, trial.file.name)
        return audio

    result = try_write(audios)
    if isinstance(result, EarmarkError) and len(audios) > 1:
        # Short tracks are analysed together, so only a run of each alone identifies the cause.
        audios = [validate_alone(audio) for audio in audios]
        result = try_write(audios)
    if isinstance(result, EarmarkError):
        return Batch(None, [result if isinstance(audio, Audio) else audio for audio in audios])
    return result


def _write_segment(
    audios: Sequence[Audio | EarmarkError],
    directory: Path,
    models: ModelRunner,
    split_channels: bool,
) -> Batch:
    """Only an `InvalidInputError` becomes an outcome. Any other exception fails the segment."""
    with (
        translate_storage_errors(directory),
        contextlib.closing(SegmentWriter(directory)) as writer,
    ):
        tracks = TrackWriter(writer, models)
        outcomes = [
            _write_recording(audio, tracks, split_channels) if isinstance(audio, Audio) else audio
            for audio in audios
        ]
        tracks.flush()
        is_used = any(isinstance(outcome, WrittenRecording) for outcome in outcomes)
        return Batch(writer.finish() if is_used else None, outcomes)


def _write_recording(
    audio: Audio, tracks: TrackWriter, split_channels: bool
) -> WrittenRecording | EarmarkError:
    """Channels are decoded one after another, so that memory use doesn't grow with their count."""

    def write_track(channel: int) -> Decoder:
        slots[channel], decoder = tracks.add(lambda: Decoder(audio, SAMPLE_RATE, channel))
        return decoder

    slots: dict[int, int] = {}
    try:
        file_version = _read_source_version(audio)
        first = write_track(int(split_channels))
        for channel in range(2, first.channels * split_channels + 1):
            if write_track(channel).sample_count != first.sample_count:
                raise InvalidInputError("the file changed while it was being read")
        source = (0, "") if audio.pcm else (audio.size(), hash_audio(audio))
        if _read_source_version(audio) != file_version:  # The hash may be of other bytes.
            source = 0, ""
    except InvalidInputError as error:
        return error
    return WrittenRecording(slots, first.sample_count, "; ".join(first.decode_errors), *source)


def _read_source_version(audio: Audio) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError, ValueError):  # Decoding reports an unreadable path.
        if isinstance(audio.content, Path):
            return read_file_version(audio.content)
    return None


def initialise_worker(model: bytes, parent_id: int) -> None:
    """Set up a worker process, which runs at a low priority and exits when its parent does."""
    global _models
    _models = ModelRunner(model, torch.device("cpu"))
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    lower_thread_priority()
    threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()


def run_worker_batch(
    audios: Sequence[Audio | EarmarkError], directory: Path, split_channels: bool, cancel_path: Path
) -> Batch:
    """Run `write_batch` in a worker. The parent cancels it by creating `cancel_path`."""
    with cancellation_scope(lambda: not cancel_path.exists()):
        return write_batch(audios, directory, _models, split_channels)


def _exit_with_parent(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(1)
    os._exit(1)
