"""Decodes stations' audio in worker processes.

FFmpeg releases the GIL for each packet. In the monitor's own process, it would have to regain it
from hundreds of threads each time, and could use only one core.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from queue import SimpleQueue
from typing import Literal, NamedTuple

import numpy as np

from earmark.api.audio import Audio, LiveAudio
from earmark.clients.monitoring.blocks import SAMPLE_RATE, Samples, StreamError
from earmark.clients.monitoring.threads import start_thread
from earmark.index.audio.decode import Decoder

_STATIONS_PER_PROCESS = 50
# Up to this much audio waits in the resampler, so it bounds the error of a stall's start time.
_RESAMPLED_SAMPLES = 2048
# A gap in the timestamps can turn one chunk into hours of silence, which is returned in parts.
_MAX_OUTPUT_SAMPLES = 60 * SAMPLE_RATE
_NO_SAMPLES = np.zeros(0, np.float32)


class _Output(NamedTuple):
    """What a decoder produced from one chunk, and why it stopped."""

    samples: Samples
    state: Literal["needs_input", "has_more", "ended"]
    error: str = ""


class DecoderPool:
    """Thread-safe. Its failures are `StreamError`s, and a process that crashes is replaced."""

    def __init__(self, station_count: int) -> None:
        process_count = min(os.process_cpu_count() or 1, -(-station_count // _STATIONS_PER_PROCESS))
        # A live stream's state is in one process, so each has its own executor.
        self._executors = [_start_executor() for _ in range(process_count)]
        self._lock, self._job_ids = threading.Lock(), itertools.count()

    def decode_segment(self, content: bytes) -> Samples:
        """Decode a whole file."""
        output = self._call(self._get_executor(next(self._job_ids)), _decode_segment, content)
        if output.error:
            raise StreamError("undecodable", output.error)
        return output.samples

    def decode_stream(self, chunks: Iterable[bytes]) -> Iterator[Samples]:
        """Yield the samples that each of `chunks` completes, before the next chunk is read."""
        executor, state = self._get_executor(job_id := next(self._job_ids)), "needs_input"
        chunks = filter(None, chunks)
        try:
            while state != "ended":
                chunk = next(chunks, b"") if state == "needs_input" else None
                samples, state, error = self._call(executor, _feed_stream, job_id, chunk)
                if len(samples):
                    yield samples
                if error:
                    raise StreamError("undecodable", error)
        finally:
            with contextlib.suppress(StreamError):
                while state != "ended":
                    state = self._call(executor, _feed_stream, job_id, b"").state

    def close(self) -> None:
        """Stop the processes."""
        with self._lock:
            executors, self._executors = self._executors, []
        for executor in executors:
            executor.shutdown()

    def _get_executor(self, job_id: int) -> ProcessPoolExecutor:
        with self._lock:
            if not self._executors:
                raise StreamError("disconnected", "the monitor is stopping")
            return self._executors[job_id % len(self._executors)]

    def _call[*Arguments](
        self,
        executor: ProcessPoolExecutor,
        function: Callable[[*Arguments], _Output],
        *arguments: *Arguments,
    ) -> _Output:
        try:
            return executor.submit(function, *arguments).result()
        except BrokenProcessPool:
            with self._lock:
                if executor in self._executors:
                    self._executors[self._executors.index(executor)] = _start_executor()
            raise StreamError("undecodable", "the decoding process crashed") from None


def _start_executor() -> ProcessPoolExecutor:
    """Return once its process is ready, since a slow first call would misdate audio."""
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    executor.submit(_initialise_worker).result()
    return executor


class _StreamDecoder:
    """Runs in a worker. FFmpeg pulls its input, so each stream needs a thread."""

    def __init__(self) -> None:
        self._chunks, self._outputs = SimpleQueue[bytes | None](), SimpleQueue[_Output]()
        self._decoded: list[Samples] = []
        start_thread(self._run)

    def feed(self, chunk: bytes | None) -> _Output:
        """Decode `chunk`, or with None continue after `has_more`. No bytes end the stream."""
        self._chunks.put(chunk)
        return self._outputs.get()

    def _run(self) -> None:
        audio, message = LiveAudio(self._iter_chunks()), ""
        try:
            for samples in Decoder(audio, SAMPLE_RATE, live_samples=_RESAMPLED_SAMPLES):
                self._decoded.append(samples)
                if sum(map(len, self._decoded)) > _MAX_OUTPUT_SAMPLES:
                    self._outputs.put(_Output(self._take_samples(), "has_more"))
                    if self._chunks.get() is not None:
                        break
        except Exception as error:  # No data from one station may stop the others.
            message = str(error) or type(error).__name__
        self._outputs.put(_Output(self._take_samples(), "ended", message))

    def _iter_chunks(self) -> Iterator[bytes]:
        while chunk := self._chunks.get():
            yield chunk
            self._outputs.put(_Output(self._take_samples(), "needs_input"))

    def _take_samples(self) -> Samples:
        decoded, self._decoded = self._decoded, []
        return np.concatenate([_NO_SAMPLES, *decoded])


# A worker's live streams, by job id.
_stream_decoders: dict[int, _StreamDecoder] = {}


def _initialise_worker() -> None:
    """Import PyAV, and exit only with the monitor, which flushes its streams on a signal."""
    import earmark.index.audio.demuxing  # noqa: F401

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, signal.SIG_IGN)
    start_thread(exit_with_parent)


def _feed_stream(job_id: int, chunk: bytes | None) -> _Output:
    decoder = _stream_decoders.pop(job_id, None) or _StreamDecoder()
    if (output := decoder.feed(chunk)).state != "ended":
        _stream_decoders[job_id] = decoder
    return output


def _decode_segment(content: bytes) -> _Output:
    try:
        return _Output(np.concatenate([*Decoder(Audio(content), SAMPLE_RATE)]), "ended")
    except Exception as error:  # No data from one station may stop the others.
        return _Output(_NO_SAMPLES, "ended", str(error) or type(error).__name__)
