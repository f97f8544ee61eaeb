"""An ordinary file, however it was saved, gives the same result, or a message with the cause."""

import contextlib
import io
import itertools
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import soxr

from earmark.api import Audio, InvalidInputError, limits
from earmark.index.audio import wav
from earmark.index.audio.decode import Decoder
from examples import sounds
from tests.conftest import build_library, cut_excerpt, get_offset_seconds, search_samples

SAMPLES = cut_excerpt(build_library()["low/1"], 4, 6)


def encode(muxer, codec, rate, samples=SAMPLES, gains=(1,), **options):
    content, layout = io.BytesIO(), {1: "mono", 2: "stereo", 6: "5.1"}[len(gains)]
    with av.open(content, "w", muxer) as container:
        stream = container.add_stream(codec, rate, layout=layout, **options)
        channels = np.outer(gains, soxr.resample(samples, 8000, rate)).astype(np.float32)
        frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return content.getvalue()


def encode_halves(muxer, codec, rates):
    parts = zip(np.split(SAMPLES, 2), rates, strict=True)
    return b"".join(encode(muxer, codec, rate, part) for part, rate in parts)


def encode_wav_with_size(size):
    content = sounds.encode_wav(SAMPLES)
    return (
        content[:4]
        + struct.pack("<I", size + 36)
        + content[8:40]
        + struct.pack("<I", size)
        + content[44:]
    )


ENCODERS = {
    "u8.wav": lambda: encode("wav", "pcm_u8", 8000),
    "s24.wav": lambda: encode("wav", "pcm_s24le", 96000),
    "f64.wav": lambda: encode("wav", "pcm_f64le", 11025),
    "adpcm.wav": lambda: encode("wav", "adpcm_ima_wav", 8000),
    "surround.wav": lambda: encode("wav", "pcm_s16le", 48000, gains=(0, 0, 1, 0, 0, 0)),
    "opposite_phase.wav": lambda: encode("wav", "pcm_s16le", 8000, gains=(1, -1)),
    "left_silent.wav": lambda: encode("wav", "pcm_s16le", 8000, gains=(0, 1)),
    "quiet.wav": lambda: sounds.encode_wav(SAMPLES * 0.003),
    "stale_sizes.wav": lambda: encode_wav_with_size(16000),
    "zero_sizes.wav": lambda: encode_wav_with_size(0),
    "mp3_inside.wav": lambda: encode("mp3", "libmp3lame", 44100),
    "wav_inside.ulaw": lambda: sounds.encode_wav(SAMPLES),
    "a.flac": lambda: encode("flac", "flac", 16000),
    "a.opus": lambda: encode("ogg", "libopus", 48000),
    "a.m4a": lambda: encode("mp4", "aac", 44100),
    "a.ts": lambda: encode("mpegts", "mp2", 48000),
    "a.ULAW": lambda: encode("mulaw", "pcm_mulaw", 8000),
    "a.g722": lambda: encode("g722", "g722", 16000),
    "rate_change.aac": lambda: encode_halves("adts", "aac", (44100, 48000)),
    "chained.ogg": lambda: encode_halves("ogg", "flac", (16000, 22050)),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_search_finds_offset_in_each_format(client, name):
    recording = client.add(Audio(ENCODERS[name](), name), id=name)
    assert recording.duration_seconds == pytest.approx(6, abs=0.15)
    assert bool(recording.damage) == (name == "stale_sizes.wav")
    for method in "auto", "two-stage":
        (match,) = search_samples(client, cut_excerpt(SAMPLES, 3.5, 2.4), method=method)
        assert get_offset_seconds(match) == pytest.approx(3.5, abs=0.1)


@pytest.mark.parametrize(
    ("samples", "rate"),
    [
        (SAMPLES.astype(np.float64), 8000),
        (SAMPLES.tolist(), 8000),
        ((SAMPLES * 32767).astype(np.int16), 8000),
        ((SAMPLES * 32767).astype(">i2"), 8000),
        ((SAMPLES * 32767).astype("<i2").tobytes(), 8000),
        ((SAMPLES * 2**30).astype(np.int32), 8000),
        ((SAMPLES * 127 + 128).astype(np.uint8), 8000),
        (np.stack([SAMPLES, -SAMPLES]), 8000),
        (soxr.resample(np.stack([SAMPLES] * 3, 1), 8000, 44100), 44100),
    ],
    ids=range(9),
)
def test_search_accepts_each_array_type(filled, samples, rate):
    (match,) = filled.search(samples, sample_rate=rate).matches
    assert (match.id, get_offset_seconds(match)) == ("low/1", pytest.approx(4, abs=0.02))


@pytest.mark.parametrize(
    ("audio", "rate", "cause"),
    [
        (b"", None, "empty"),
        (sounds.encode_wav(SAMPLES[:0]), None, "no samples"),
        (b"<html>404</html>" * 50, None, "not a readable audio file"),
        (np.array([0, np.nan, 0.0]), 8000, "NaN"),
        (np.array([0, np.inf] * 500), 16000, "NaN"),
        (b"\0\0\0", 8000, "inside a sample"),
        (SAMPLES, 8, "sample_rate"),
        (SAMPLES, None, "sample_rate"),
        (np.zeros((40, 40)), 8000, "channels"),
        (np.zeros((2, 2, 2)), 8000, "axes"),
        ("missing.wav", None, "No such file"),
        ("/", None, "not a regular file"),
    ],
    ids=range(12),
)
def test_invalid_audio_raises_cause_and_stores_nothing(archive, index, audio, rate, cause):
    with pytest.raises(InvalidInputError, match=cause):
        archive.add(audio, id="bad", sample_rate=rate)
    with pytest.raises(InvalidInputError, match=cause):
        archive.search(audio, sample_rate=rate)
    assert archive.stats().recordings == 0
    assert not list((index.path / "segments").iterdir())


def test_add_rejects_playlist(index, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.wav").write_bytes(sounds.encode_wav(SAMPLES))
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile real.wav\n")
    with pytest.raises(InvalidInputError, match="playlist"):
        index.add("list.ffconcat")


def test_add_fills_and_reports_transport_stream_gap(client):
    content = encode("mpegts", "mp2", 48000)
    tenth = len(content) // 1880 * 188
    recording = client.add(content[: 2 * tenth] + content[4 * tenth :], id="gap")
    assert "gaps" in recording.damage
    (match,) = search_samples(client, cut_excerpt(SAMPLES, 3.5, 2.4))
    assert get_offset_seconds(match) == pytest.approx(3.5, abs=0.05)


@pytest.mark.parametrize("name", ["a.flac", "s24.wav", "mp3_inside.wav"])
def test_add_indexes_and_reports_truncated_file(client, name):
    content = ENCODERS[name]()
    recording = client.add(content[: len(content) // 2], id="half")
    assert 2 < recording.duration_seconds < 3.5 and recording.damage


def test_add_rejects_audio_over_duration_limit(index, monkeypatch):
    monkeypatch.setattr(limits, "MAX_AUDIO_HOURS", 0.001)
    with pytest.raises(InvalidInputError, match="hours long"):
        index.add(SAMPLES, id="long", sample_rate=8000)


def decode_all(content):
    decoder = Decoder(Audio(content), 8000)
    return np.concatenate(list(decoder)), decoder.decode_errors


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_direct_wav_reader_matches_ffmpeg(monkeypatch, rate):
    content = encode("wav", "pcm_s16le", rate)
    assert wav.seek_to_samples(io.BytesIO(content)).sample_rate == rate
    direct = decode_all(content)
    monkeypatch.setattr(wav, "seek_to_samples", lambda _: None)
    np.testing.assert_equal(direct, decode_all(content))


def test_corrupt_wav_header_decodes_or_raises_invalid_input():
    content = sounds.encode_wav(SAMPLES[:2000])
    for position, value in itertools.product(range(44), (0, 255)):
        with contextlib.suppress(InvalidInputError):
            decode_all(content[:position] + bytes([value]) + content[position + 1 :])


def test_ingest_worker_imports_no_numba():
    program = "import sys, earmark.index.ingest.worker; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
