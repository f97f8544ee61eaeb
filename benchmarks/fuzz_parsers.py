"""Mutates valid audio files and manifests, and checks that only `InvalidInputError` escapes.

Usage: python -m benchmarks.fuzz_parsers SECONDS [--target audio|manifest] [--seed N]
"""

import argparse
import contextlib
import functools
import io
import itertools
import random
import re
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable
from pathlib import Path
from zoneinfo import ZoneInfo

import av
import numpy as np

from earmark.api import Audio, InvalidInputError, LiveAudio
from earmark.clients.manifest import read_manifest
from earmark.index.audio.decode import Decoder

# (muxer, codec, sample rate, track count)
_ENCODINGS = (
    ("wav", "pcm_s16le", 8000, 1), ("wav", "pcm_f32le", 11025, 1), ("wav", "adpcm_ms", 8000, 1),
    ("w64", "pcm_s16le", 8000, 1), ("au", "pcm_mulaw", 8000, 1), ("voc", "pcm_u8", 8000, 1),
    ("aiff", "pcm_s16be", 8000, 1), ("caf", "pcm_s16le", 8000, 1), ("flac", "flac", 8000, 1),
    ("ogg", "libopus", 8000, 1), ("ogg", "flac", 8000, 1), ("mp3", "libmp3lame", 8000, 1),
    ("adts", "aac", 8000, 1), ("ac3", "ac3", 32000, 1), ("mpegts", "mp2", 16000, 1),
    ("mpegts", "aac", 8000, 2), ("matroska", "flac", 8000, 2), ("webm", "libopus", 8000, 1),
    ("mp4", "aac", 8000, 2), ("flv", "aac", 8000, 1), ("asf", "mp2", 16000, 1),
)  # fmt: skip
_SPHERE_HEADER = (
    b"NIST_1A\n   1024\nsample_count -i 800\nsample_rate -i 8000\nchannel_count -i 1\n"
    b"sample_n_bytes -i 2\nsample_byte_format -s2 01\nend_head\n"
)
_BINARY_TOKENS = bytes(4), bytes(8), b"\xff" * 4, b"\xff" * 8, b"\xff\xff\xff\x7f", b"\x80", b"\1"
_MANIFESTS = (
    b'path,id,time,labels,note\na.wav,1,2026-03-01T09:30+01:00,a=b;c=d,"x,\ny"\n../b,2,,,\n',
    b"\xef\xbb\xbfCalls\r\nPath;Date;Start Time\r\ns3://b/a.wav;2026-10-25;02:30:00 UTC\r\n",
    b"path\tRecorded At\na.wav\t01/03/2026 09:30\nb.wav\t2026-W09-7 09:30\n",
    b'{"path": "a", "id": 1.10, "time": "2026-03-01", "labels": {"a": true}, "b": null}\n',
)
_TEXT_TOKENS = (
    *(bytes([byte]) for byte in b'",;|\t\r\n\0{}[]=\\/ :+'),
    b"\\ud800", b"path", b"time", b"labels", b"NaN", b"0001-01-01", b"9999-12-31T23:59-23:59",
    "\u0663\u0130\u017f".encode(), b"[" * 2000, b"x" * 5000, b"/../", b'{"labels":',
)  # fmt: skip
_TIME_FORMATS = None, None, None, "%d/%m/%Y %H:%M", "%Y-%m-%d %H:%M:%S %Z", "%Y%Y", "%", "%G %c"
# A corrupt timestamp may declare a gap of hours, which is valid and takes long to fill.
_MAX_CHUNKS = 50


@functools.cache
def encode_samples() -> list[bytes]:
    """Return 0.7 s of noise in each format that has a parser of ours."""
    files = [_SPHERE_HEADER.ljust(1024) + bytes(1600)]
    for muxer, codec, sample_rate, track_count in _ENCODINGS:
        samples = np.random.default_rng(0).normal(0, 0.1, (1, sample_rate * 7 // 10))
        output = io.BytesIO()
        with av.open(output, "w", muxer, container_options={"fflags": "bitexact"}) as container:
            tracks = [
                container.add_stream(codec, sample_rate, layout="mono") for _ in range(track_count)
            ]
            for track in tracks:
                assert isinstance(track, av.AudioStream)
                frame = av.AudioFrame.from_ndarray(samples.astype(np.float32), "fltp", "mono")
                frame.sample_rate, frame.pts = sample_rate, 0
                container.mux([*track.encode(frame), *track.encode(None)])
        files.append(output.getvalue())
    wav = files[1]
    ds64_chunk = b"ds64\x1c\0\0\0" + (len(wav) + 28).to_bytes(8, "little") + bytes(20)
    return [*files, b"RF64\xff\xff\xff\xffWAVE" + ds64_chunk + wav[12:]]


def mutate_bytes(content: bytes, tokens: tuple[bytes, ...], generator: random.Random) -> bytes:
    """Overwrite, insert, delete or truncate at a few offsets, half of them in the header."""
    mutated = bytearray(content)
    for _ in range(generator.randint(1, 5)):
        offset = generator.randint(0, min(len(mutated), generator.choice([128, len(mutated)])))
        token = generator.choice([generator.choice(tokens), generator.randbytes(1)])
        lengths = len(token), 0, generator.randrange(200), len(mutated)
        (replaced_bytes,) = generator.choices(lengths, weights=(12, 4, 2, 1))
        mutated[offset : offset + replaced_bytes] = token
    return bytes(mutated)


def fuzz_audio(generator: random.Random, _: Path) -> None:
    """Decode one mutated file or concatenation of files, as a file or as a live stream."""
    first, other = generator.choices(encode_samples(), k=2)
    suffix = generator.choice([b"", b"", first, other])
    content = mutate_bytes(first + suffix, _BINARY_TOKENS, generator)
    chunks = map(bytes, itertools.batched(content, generator.choice([61, 4096]), strict=False))
    audio = LiveAudio(chunks) if generator.random() < 0.3 else Audio(content)
    deque(itertools.islice(Decoder(audio, 8000, generator.randrange(3)), _MAX_CHUNKS), maxlen=0)


def fuzz_manifest(generator: random.Random, directory: Path) -> None:
    """Read one mutated manifest."""
    content = mutate_bytes(generator.choice(_MANIFESTS), _TEXT_TOKENS, generator)
    if generator.random() < 0.9:  # Most random bytes would fail as invalid UTF-8.
        content = content.decode(errors="ignore").encode()
    (path := directory / "manifest").write_bytes(content)
    zone = generator.choice([None, ZoneInfo("Europe/Paris")])
    deque(read_manifest(path, zone, generator.choice(_TIME_FORMATS)), maxlen=0)


TARGETS: dict[str, Callable[[random.Random, Path], None]] = {
    "audio": fuzz_audio,
    "manifest": fuzz_manifest,
}


def run_case(target: str, seed: int, directory: Path) -> bool:
    """Return whether the input for `seed` is accepted. Unexpected exceptions propagate."""
    with contextlib.suppress(InvalidInputError):
        TARGETS[target](random.Random(seed), directory)
        return True
    return False


def main() -> None:
    """Print the first traceback of each distinct failure, and exit with 1 if there is any."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, help="CPU time for each target")
    parser.add_argument("--target", choices=TARGETS)
    parser.add_argument("--seed", type=int, default=0, help="the first input's seed")
    arguments = parser.parse_args()
    failures: set[str] = set()
    for target in [arguments.target] if arguments.target else TARGETS:
        deadline, seed, max_seconds = time.process_time() + arguments.seconds, arguments.seed, 0.0
        with tempfile.TemporaryDirectory() as directory:
            while (start_time := time.process_time()) < deadline:
                try:
                    run_case(target, seed, Path(directory))
                except Exception as error:
                    if (signature := re.sub(r"\d+", "", repr(error))[:60]) not in failures:
                        failures.add(signature)
                        print(f"{target}, seed {seed}:\n{traceback.format_exc()}", flush=True)
                max_seconds = max(max_seconds, time.process_time() - start_time)
                seed += 1
        print(f"{target}: {seed - arguments.seed} inputs, the slowest in {max_seconds:.2f} s")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
