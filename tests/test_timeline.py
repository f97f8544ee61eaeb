"""Decoded audio is at the container's times, in files and live streams."""

import functools
import io
import re
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import soxr
from scipy.signal import fftconvolve

from benchmarks.mock_stations import encode_slots
from earmark.api import Audio, InvalidInputError, LiveAudio
from earmark.index.audio.decode import Decoder
from tests.conftest import concatenate_audio, cut_excerpt, get_offset_seconds, search_samples
from tests.test_decoding import SAMPLES

# Noise has one correlation peak, and this much bandwidth survives every codec.
NOISE = soxr.resample(np.random.default_rng(0).normal(0, 0.1, 18000), 2000, 8000)
THIRDS = np.split(NOISE, 3)


def mux(muxer, codec, *tracks, rate=16000, retime=None, video=False, default=0, **options):
    """Encode tracks. `retime` maps a packet's index and time to a new time, or None to drop it."""
    output = io.BytesIO()
    with av.open(output, "w", muxer, container_options=options) as container:
        streams = [container.add_stream(codec, rate, layout="mono") for _ in tracks]
        streams[default].disposition = av.stream.Disposition.default
        if video:
            picture = container.add_stream("mpeg4", 5, width=16, height=16)
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            for frame.pts in range(5):
                container.mux(picture.encode(frame))
        for stream, samples in zip(streams, tracks, strict=True):
            resampled = soxr.resample(samples, 8000, rate).astype(np.float32)
            frame = av.AudioFrame.from_ndarray(resampled[None], "fltp", "mono")
            frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
            for index, packet in enumerate([*stream.encode(frame), *stream.encode(None)]):
                seconds = float(packet.pts * packet.time_base)
                if (seconds := retime(index, seconds) if retime else seconds) is not None:
                    packet.pts = packet.dts = round(seconds / packet.time_base)
                    container.mux(packet)
    return output.getvalue()


def shift_by(offset_seconds, from_seconds=-1):
    return lambda _, seconds: seconds + offset_seconds * (seconds >= from_seconds)


def decode_content(content, chunk_bytes=None, channel=0):
    """Decode a file, or with `chunk_bytes` a live stream."""
    offsets = range(0, len(content), chunk_bytes or len(content))
    chunks = (content[offset : offset + offsets.step] for offset in offsets)
    decoder = Decoder(LiveAudio(chunks) if chunk_bytes else Audio(content), 8000, channel)
    return np.concatenate(list(decoder)), "; ".join(decoder.decode_errors)


def measure_delay(samples, source_seconds):
    """Return how many seconds later than in `NOISE` the excerpt at `source_seconds` occurs."""
    skipped_count = max(0, len(samples) - 8000 * 30)
    excerpt = cut_excerpt(NOISE, source_seconds, 0.3)
    peak_index = fftconvolve(samples[skipped_count:], excerpt[::-1], "valid").argmax()
    return (skipped_count + peak_index) / 8000 - source_seconds


file_and_live = pytest.mark.parametrize("chunk_bytes", [None, 97], ids=["file", "live"])


@file_and_live
@pytest.mark.parametrize("muxer", ["matroska", "mpegts"])
def test_decoder_keeps_delay_of_audio_after_video(muxer, chunk_bytes):
    content = mux(muxer, "libopus", NOISE, retime=shift_by(3), video=True)
    samples, errors = decode_content(content, chunk_bytes)
    assert (measure_delay(samples, 1), errors) == (pytest.approx(3, abs=0.02), "")


@file_and_live
@pytest.mark.parametrize(
    ("muxer", "gap_seconds"), [("matroska", 0.06), ("matroska", 3700), ("mpegts", 20)]
)
def test_decoder_fills_gap(muxer, gap_seconds, chunk_bytes):
    content = mux(muxer, "libopus", NOISE, retime=shift_by(gap_seconds, 4))
    samples, errors = decode_content(content, chunk_bytes)
    assert measure_delay(samples, 8) == pytest.approx(gap_seconds, abs=0.015) and "gaps" in errors


@file_and_live
def test_decoder_does_not_drift_after_packet_loss(chunk_bytes):
    content = mux("webm", "libopus", NOISE, retime=lambda n, time: None if n % 25 == 9 else time)
    samples, errors = decode_content(content, chunk_bytes)
    assert measure_delay(samples, 7.8) == pytest.approx(0, abs=0.01) and "gaps" in errors


def test_decoder_ignores_timestamp_jitter():
    content = mux("webm", "libopus", NOISE, retime=lambda n, time: time + 0.015 * (n % 7 == 3))
    np.testing.assert_equal(decode_content(content), decode_content(mux("webm", "libopus", NOISE)))


def test_decoder_follows_timestamps_of_fast_sample_clock():
    samples, errors = decode_content(mux("webm", "libopus", NOISE, retime=lambda _, t: t * 0.97))
    assert (measure_delay(samples, 8), errors) == (pytest.approx(-0.24, abs=0.06), "")


def mux_segments(*offsets_seconds, **options):
    return b"".join(
        mux("mpegts", "mp2", samples, retime=shift_by(offset), **options)
        for samples, offset in zip(THIRDS, offsets_seconds, strict=True)
    )


def concatenate_thirds(*encoders):
    return b"".join(encode(samples) for encode, samples in zip(encoders, THIRDS, strict=True))


def encoder(muxer, codec, **options):
    return functools.partial(mux, muxer, codec, **options)


CHANGING_STREAMS = {
    "reset": lambda: mux_segments(5000, 1, 4),
    "inserted_segment": lambda: mux_segments(100, 1, 106),
    "resumed_time_base": lambda: mux_segments(100, 1, 103),
    "discontinuity": lambda: mux_segments(1, 500, 900, mpegts_flags="initial_discontinuity"),
    "pid_and_codec": lambda: concatenate_thirds(
        encoder("mpegts", "mp2"),
        encoder("mpegts", "mp2", mpegts_start_pid="300", tables_version="1"),
        encoder("mpegts", "aac", rate=48000, mpegts_service_id="7"),
    ),
    "chained_ogg": lambda: concatenate_thirds(
        encoder("ogg", "flac"), encoder("ogg", "libopus"), encoder("ogg", "flac", rate=8000)
    ),
    "mp3_aac_ac3": lambda: concatenate_thirds(
        encoder("mp3", "libmp3lame", rate=44100),
        encoder("adts", "aac", rate=48000),
        encoder("ac3", "ac3", rate=44100),
    ),
    "flac": lambda: concatenate_thirds(
        *(encoder("flac", "flac", rate=n * 8000) for n in (1, 2, 1))
    ),
    "webm": lambda: concatenate_thirds(*[encoder("webm", "libopus")] * 3),
}


@file_and_live
@pytest.mark.parametrize("name", CHANGING_STREAMS)
def test_decoder_continues_across_stream_change(name, chunk_bytes):
    samples, errors = decode_content(CHANGING_STREAMS[name](), chunk_bytes)
    assert [measure_delay(samples, seconds) for seconds in (1, 4, 7)] == pytest.approx(
        [0, 0, 0], abs=0.15
    )
    assert not errors


def test_decoder_waits_for_first_pmt_of_live_transport_stream():
    null_packets = b"\x47\x1f\xff\x10".ljust(188, b"\xff") * 500
    content = mux("mpegts", "mp2", NOISE)
    np.testing.assert_equal(
        decode_content(null_packets + content, 1316), decode_content(content, 1316)
    )


@file_and_live
def test_decoder_starts_joined_ogg_broadcast_at_zero(chunk_bytes):
    content = mux("ogg", "flac", NOISE)
    page_offsets = [match.start() for match in re.finditer(b"OggS", content)]
    joined = content[: page_offsets[2]] + content[page_offsets[7] :]
    samples, errors = decode_content(joined, chunk_bytes)
    assert len(samples) < 4.5 * 8000 and not errors


@pytest.mark.parametrize("fraction", [0.05, 0.4])
@pytest.mark.parametrize(
    ("muxer", "codec"), [("flac", "flac"), ("ogg", "libopus"), ("mp3", "libmp3lame")]
)
def test_decoder_keeps_times_after_overwritten_bytes(muxer, codec, fraction):
    content = mux(muxer, codec, NOISE, metadata_header_padding="0")
    start, size = round(fraction * len(content)), len(content) // 10
    noise = np.random.default_rng(1).bytes(size)
    samples, errors = decode_content(content[:start] + noise + content[start + size :])
    assert measure_delay(samples, 8) == pytest.approx(0, abs=0.1) and errors


def test_add_reads_default_track_or_splits_all_tracks(client):
    late_samples = concatenate_audio(np.zeros(8000), SAMPLES)
    content = mux("matroska", "flac", NOISE[:24000], late_samples, default=1)
    split = client.create_collection("split", split_channels=True)
    assert client.add(content, id="call").damage == "only audio track 2 of 2 was read"
    recording = split.add(content, id="call")
    assert (recording.channels, recording.damage) == (2, "")
    for archive, channel in (client, None), (split, 2):
        (match,) = search_samples(archive, cut_excerpt(SAMPLES, 3, 3))
        assert (match.channel, get_offset_seconds(match)) == (channel, pytest.approx(4, abs=0.02))


@pytest.mark.parametrize(
    ("muxer", "codec", "options"),
    [
        ("wav", "pcm_s16le", {"rf64": "always"}),
        ("w64", "pcm_s16le", {}),
        ("au", "pcm_mulaw", {}),
        ("voc", "pcm_u8", {}),
        ("caf", "pcm_s16le", {}),
        ("asf", "mp2", {}),
        ("flv", "aac", {}),
        ("ogg", "flac", {}),
        ("matroska", "flac", {}),
        ("webm", "libopus", {}),
        ("webm", "libopus", {"live": "1"}),
    ],
)
def test_decoder_reports_truncation(muxer, codec, options):
    content = mux(muxer, codec, THIRDS[0], **options)
    assert decode_content(content)[1] == ""
    assert "truncated" in decode_content(content[: len(content) * 2 // 3])[1]


def test_decoder_refuses_declared_73_hours_before_first_chunk():
    flac = bytearray(mux("flac", "flac", THIRDS[0], rate=8000))
    flac[22:26] = (73 * 3600 * 8000).to_bytes(4)  # STREAMINFO's sample count.
    for content in flac, mux("matroska", "flac", NOISE, retime=shift_by(73 * 3600, 8)):
        with pytest.raises(InvalidInputError, match="over 72 hours"):
            next(iter(Decoder(Audio(bytes(content)), 8000)))


def test_decoder_reads_dsf():
    rate = 2_822_400
    running_sum = np.cumsum(0.5 + soxr.resample(NOISE[:8000], 8000, rate, "LQ"))
    bits = np.diff(running_sum.astype(int), prepend=0).astype(bool)[: 80 * 32768]
    data = np.packbits(bits, bitorder="little").tobytes()
    header = struct.pack("<4s3Q", b"DSD ", 28, 92 + len(data), 0)
    header += struct.pack("<4sQ6IQ2I", b"fmt ", 52, 1, 0, 1, 1, rate, 1, len(bits), 4096, 0)
    samples, errors = decode_content(header + struct.pack("<4sQ", b"data", 12 + len(data)) + data)
    assert (measure_delay(samples, 0.4), errors) == (pytest.approx(0, abs=0.01), "")


def test_decoder_resumes_live_adts_after_corrupt_bytes():
    noise = np.random.default_rng(0).normal(0, 0.05, 80_000).astype(np.float32)
    aac, mp3 = encode_slots(noise, "aac"), encode_slots(noise, "mp3")
    generator = np.random.default_rng(0)
    corrupt = [generator.bytes(len(chunk)) for chunk in (aac * 2)[:76]]
    decoder = Decoder(LiveAudio([*mp3, *aac, *corrupt, *aac * 3]), 8000)
    samples = np.concatenate([*decoder])
    assert np.count_nonzero(samples) / 8000 > 49 and decoder.decode_errors
