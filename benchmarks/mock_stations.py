"""A local HTTP server that plays Icecast and HLS stations in real time, with scripted faults."""

import contextlib
import io
import itertools
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Literal, NamedTuple

import av
import numpy as np
import soxr

from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE

type FaultType = Literal["drop", "refuse", "stall", "garbage"]

# Container, encoder, sample rate and bit rate.
CODECS = {
    "mp3": ("mp3", "libmp3lame", 44100, 128_000),
    "aac": ("adts", "aac", 48000, 96_000),
}
SLOT_SECONDS = 0.25
_SEGMENT_SLOTS, _PLAYLIST_SEGMENTS = 16, 5


class Fault(NamedTuple):
    """`drop` closes connections at its start. `refuse` also answers 503 until its end.

    During `stall` nothing is sent, and during `garbage` the audio is replaced with random bytes.
    """

    type: FaultType
    start_seconds: float
    end_seconds: float


@dataclass
class MockStation:
    """`slots` hold the encoded audio, `SLOT_SECONDS` each. They are played in a loop."""

    slots: Sequence[bytes]
    faults: Sequence[Fault] = ()
    burst_seconds: float = 4
    has_program_time: bool = False

    def get_fault(self, seconds: float) -> FaultType | None:
        """Return the type of the fault at `seconds`, if any."""
        return next(
            (f.type for f in self.faults if f.start_seconds <= seconds < f.end_seconds), None
        )

    def read_slots(self, first_index: int, end_index: int) -> bytes:
        """Join a range of slots."""
        return b"".join(self.slots[i % len(self.slots)] for i in range(first_index, end_index))


def encode_slots(samples: Samples, codec: str) -> list[bytes]:
    """Encode as stereo, and group the frames into slots by their start times."""
    container_format, encoder, sample_rate, bit_rate = CODECS[codec]
    content, frame_sizes = io.BytesIO(), []
    options = {"write_xing": "0", "id3v2_version": "0"} if codec == "mp3" else {}
    with av.open(content, "w", container_format, options=options) as container:
        speed_options = {"compression_level": "9"} if codec == "mp3" else {"aac_coder": "fast"}
        stream = container.add_stream(
            encoder, sample_rate, options=speed_options, layout="stereo", bit_rate=bit_rate
        )
        assert isinstance(stream, av.AudioStream)
        padded = np.pad(samples, (0, 3 * SAMPLE_RATE))  # The encoder keeps its last frames.
        channels = np.tile(soxr.resample(padded, SAMPLE_RATE, sample_rate, "LQ"), (2, 1))
        frame = av.AudioFrame.from_ndarray(channels, "fltp", "stereo")
        frame.sample_rate, frame.pts = sample_rate, 0
        for packet in stream.encode(frame):
            frame_sizes.append(packet.size + (7 if codec == "aac" else 0))  # The ADTS header.
            container.mux(packet)
        frames_per_slot = SLOT_SECONDS * sample_rate / stream.codec_context.frame_size
    offsets, encoded = [0, *itertools.accumulate(frame_sizes)], content.getvalue()
    slot_count = round(len(samples) / SAMPLE_RATE / SLOT_SECONDS)
    boundaries = (offsets[round(index * frames_per_slot)] for index in range(slot_count + 1))
    return [encoded[start:end] for start, end in itertools.pairwise(boundaries)]


class MockServer(ThreadingHTTPServer):
    """Serves `/NAME` as Icecast does, and `/NAME/index.m3u8`.

    `sent_slots[NAME]` holds the indices of the slots whose audio has been sent.
    """

    request_queue_size = 512

    def __init__(self, stations: Mapping[str, MockStation], start_time: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.stations, self.start_time = stations, start_time
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent_slots = {name: set[int]() for name in stations}
        self.stop_event = threading.Event()

    def count_slots(self) -> int:
        """Count the slots that have been played to their end."""
        return math.floor((time.time() - self.start_time) / SLOT_SECONDS)


@contextlib.contextmanager
def serve_stations(stations: Mapping[str, MockStation], start_time: float) -> Iterator[MockServer]:
    """Run a server on the loopback interface, whose stations began to play at `start_time`."""
    with MockServer(stations, start_time) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.stop_event.set()
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: MockServer

    def do_GET(self) -> None:
        name, _, resource = self.path.removeprefix("/").partition("/")
        station, slot_count = self.server.stations[name], self.server.count_slots()
        with contextlib.suppress(ConnectionError):
            if station.get_fault(slot_count * SLOT_SECONDS) == "refuse":
                self.send_error(503)
            elif not resource:
                self._stream(name, station, slot_count)
            elif resource == "index.m3u8":
                self._send(_format_playlist(station, slot_count, self.server.start_time).encode())
            else:
                first_index = int(resource) * _SEGMENT_SLOTS
                self._send(station.read_slots(first_index, first_index + _SEGMENT_SLOTS))
                self.server.sent_slots[name].update(
                    range(first_index, first_index + _SEGMENT_SLOTS)
                )

    def log_message(self, *_: object) -> None:
        pass

    def _send(self, content: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def _stream(self, name: str, station: MockStation, live_index: int) -> None:
        self.send_response(200)
        self.send_header("icy-name", name)
        self.end_headers()
        rng = np.random.default_rng(0)
        for index in itertools.count(
            max(0, live_index - int(station.burst_seconds / SLOT_SECONDS))
        ):
            due_time = self.server.start_time + (index + 1) * SLOT_SECONDS
            fault = station.get_fault(index * SLOT_SECONDS)
            if self.server.stop_event.wait(due_time - time.time()):
                return
            if fault in ("drop", "refuse") and index > live_index:
                return
            content = station.read_slots(index, index + 1)
            if fault == "garbage":
                self.wfile.write(rng.bytes(len(content)))
            elif fault != "stall":
                self.wfile.write(content)
                self.server.sent_slots[name].add(index)


def _format_playlist(station: MockStation, slot_count: int, start_time: float) -> str:
    """During a stall the playlist is stale, as a cache would serve it."""
    segment_seconds, seconds = _SEGMENT_SLOTS * SLOT_SECONDS, slot_count * SLOT_SECONDS
    for fault in station.faults:
        if fault.type == "stall" and fault.start_seconds <= seconds < fault.end_seconds:
            seconds = fault.start_seconds
    end_sequence = int(seconds // segment_seconds)
    first_sequence = max(0, end_sequence - _PLAYLIST_SEGMENTS)
    lines = ["#EXTM3U", f"#EXT-X-TARGETDURATION:{segment_seconds:.0f}"]
    lines.append(f"#EXT-X-MEDIA-SEQUENCE:{first_sequence}")
    if station.has_program_time:
        program_time = datetime.fromtimestamp(start_time + first_sequence * segment_seconds, UTC)
        lines.append(f"#EXT-X-PROGRAM-DATE-TIME:{program_time.isoformat()}")
    for sequence in range(first_sequence, end_sequence):
        lines += [f"#EXTINF:{segment_seconds:.3f},", str(sequence)]
    return "\n".join(lines) + "\n"
