"""A station's recent audio on disk: the queue to its matcher, and what a restart replays.

A position counts samples, including those of gaps. It starts at the epoch, but follows the
station's clock, so each chunk also stores its wall-clock time.
"""

import dataclasses
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from earmark.clients.monitoring.blocks import SAMPLE_RATE, Block, Samples

SAMPLE_BYTES = 2
_FULL_SCALE = 32767
_CHUNK_SAMPLES = 30 * SAMPLE_RATE
_MAX_TIME_ERROR_SECONDS = 0.1


@dataclasses.dataclass
class _Chunk:
    """A file of contiguous 16-bit samples."""

    path: Path
    start_position: int
    start_time: float
    sample_count: int

    @property
    def end_position(self) -> int:
        return self.start_position + self.sample_count

    def get_time(self, position: float) -> float:
        return self.start_time + (position - self.start_position) / SAMPLE_RATE

    def read(self, position: int) -> bytes:
        with self.path.open("rb", buffering=0) as file:
            file.seek((position - self.start_position) * SAMPLE_BYTES)
            return file.read((self.end_position - position) * SAMPLE_BYTES)


class Spool:
    """Has one writer and one reader. It always has a chunk: a new spool's is empty, at `now`."""

    def __init__(self, directory: Path, now: float) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._lock = directory, threading.Lock()
        chunks = []
        for path in directory.glob("*.pcm"):
            position, milliseconds = map(int, path.stem.split("_"))
            sample_count = path.stat().st_size // SAMPLE_BYTES
            chunks.append(_Chunk(path, position, milliseconds / 1000, sample_count))
        chunks.sort(key=lambda chunk: (chunk.start_position, chunk.sample_count))
        self._chunks, self.is_new = deque(chunks), not chunks
        if self.is_new:
            self._add_chunk(round(now * SAMPLE_RATE), now)

    @property
    def is_empty(self) -> bool:
        """Whether no audio has ever been written."""
        with self._lock:
            return not any(chunk.sample_count for chunk in self._chunks)

    @property
    def start_position(self) -> int:
        """The position of the oldest sample."""
        with self._lock:
            return self._chunks[0].start_position

    @property
    def end_position(self) -> int:
        """The position just after the newest sample."""
        with self._lock:
            return self._chunks[-1].end_position

    @property
    def end_time(self) -> float:
        """The time just after the newest sample."""
        return self.get_time(self.end_position)

    def count_samples_after(self, position: int) -> int:
        """Count the samples of the chunks that start at or after `position`."""
        with self._lock:
            return sum(c.sample_count for c in self._chunks if c.start_position >= position)

    def get_time(self, position: float) -> float:
        """Convert a position to seconds since the epoch."""
        with self._lock:
            earlier = (c for c in reversed(self._chunks) if c.start_position <= position)
            return next(earlier, self._chunks[0]).get_time(position)

    def append(self, block: Block) -> None:
        """Write a block: after a gap, if it isn't continuous and starts after `end_time`."""
        is_first = self.is_empty
        with self._lock:
            chunk = self._chunks[-1]
            gap_seconds = block.start_time - chunk.get_time(chunk.end_position)
            gap_samples = 0 if block.is_continuous else max(0, round(gap_seconds * SAMPLE_RATE))
            if is_first:  # A burst may start before the empty chunk.
                self._chunks.pop().path.unlink()
                chunk = self._add_chunk(round(block.start_time * SAMPLE_RATE), block.start_time)
            elif (
                gap_samples
                or abs(gap_seconds) > _MAX_TIME_ERROR_SECONDS
                or chunk.sample_count >= _CHUNK_SAMPLES
            ):
                chunk = self._add_chunk(chunk.end_position + gap_samples, block.start_time)
            with chunk.path.open("r+b") as file:
                file.seek(chunk.sample_count * SAMPLE_BYTES)
                file.write((block.samples.clip(-1, 1) * _FULL_SCALE).astype("<i2").tobytes())
            chunk.sample_count += len(block.samples)

    def read(self, position: int) -> tuple[int, bytes]:
        """Return the first audio at or after `position`, up to a chunk: its position and PCM."""
        with self._lock:
            for chunk in self._chunks:
                if chunk.sample_count and chunk.end_position > position:
                    position = max(position, chunk.start_position)
                    return position, chunk.read(position)
        return position, b""

    def iter_blocks(self, position: int) -> Iterator[Block]:
        """Yield the audio from `position` on."""
        previous_end = None
        while (result := self.read(position))[1]:
            position, pcm = result
            samples: Samples = np.frombuffer(pcm, "<i2") / np.float32(_FULL_SCALE)
            yield Block(samples, self.get_time(position), position == previous_end)
            position = previous_end = position + len(samples)

    def discard_before(self, position: float) -> None:
        """Delete the chunks that end before `position`, except the newest."""
        with self._lock:
            while len(self._chunks) > 1 and self._chunks[0].end_position < position:
                self._chunks.popleft().path.unlink(missing_ok=True)

    def _add_chunk(self, position: int, start_time: float) -> _Chunk:
        path = self._directory / f"{position}_{round(start_time * 1000)}.pcm"
        path.touch()
        self._chunks.append(chunk := _Chunk(path, position, start_time, 0))
        return chunk
