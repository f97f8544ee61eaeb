"""Round trips through real codecs, at the analysis rate and with their delay removed."""

import functools
import io

import av
import numpy as np
import soundfile
import soxr
from scipy.signal import correlate, lfilter

from earmark.index.audio.decode import Samples
from earmark.index.features.grid import SAMPLE_RATE

# FFmpeg encoder (or libsndfile subtype), its decoder, sample rate, bits per second.
type Codec = tuple[str, str, int, int]
CODECS: tuple[Codec, ...] = (
    *[("GSM610", "", 8000, 0)] * 4,
    ("ULAW", "", 8000, 0),
    ("PCM_U8", "", 8000, 0),
    ("g726", "g726", 8000, 16000),
    ("g723_1", "g723_1", 8000, 6300),
    ("real_144", "real_144", 8000, 8000),
    ("libmp3lame", "mp3", 8000, 8000),
    ("libmp3lame", "mp3", 16000, 16000),
    ("libmp3lame", "mp3", 16000, 24000),
    ("libopus", "libopus", 8000, 6000),
    ("libopus", "libopus", 8000, 12000),
    ("aac", "aac", 8000, 12000),
)


def round_trip_codec(samples: Samples, codec: Codec) -> Samples:
    """Encode and decode 1-D `samples`. The result has the same length and alignment."""
    padded = np.pad(samples, (0, SAMPLE_RATE // 2))
    return _encode_and_decode(padded, codec)[_measure_delay_samples(codec) :][: len(samples)]


@functools.cache
def _measure_delay_samples(codec: Codec) -> int:
    noise = lfilter([0.02], [1, -0.9], np.random.default_rng(0).standard_normal(2 * SAMPLE_RATE))
    decoded = _encode_and_decode(noise.astype(np.float32), codec)
    return int(np.abs(correlate(decoded, noise)[len(noise) - 1 :]).argmax())


def _encode_and_decode(samples: Samples, codec: Codec) -> Samples:
    encoder_name, decoder_name, sample_rate, bit_rate = codec
    samples = np.clip(soxr.resample(samples, SAMPLE_RATE, sample_rate), -1, 1)
    decoded: Samples
    if not decoder_name:
        file = io.BytesIO()
        soundfile.write(file, samples, sample_rate, format="WAV", subtype=encoder_name)
        decoded = soundfile.read(io.BytesIO(file.getvalue()), len(samples), dtype="float32")[0]
        return decoded
    encoder, decoder = (
        av.CodecContext.create(encoder_name, "w"),
        av.CodecContext.create(decoder_name, "r"),
    )
    assert isinstance(encoder, av.AudioCodecContext) and isinstance(decoder, av.AudioCodecContext)
    for context in encoder, decoder:
        context.sample_rate, context.layout, context.bit_rate = sample_rate, "mono", bit_rate
    encoder.format = (encoder.codec.audio_formats or [])[0]
    encoder.options = {"aac_coder": "fast"} if encoder_name == "aac" else {"compression_level": "5"}
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts = sample_rate, 0
    packets = [*encoder.encode(frame), *encoder.encode(None)]
    decoder.extradata, decoder.options = encoder.extradata, {"bits_per_coded_sample": "2"}
    resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, frame_size=32768)
    frames = [frame for packet in packets if packet.size for frame in decoder.decode(packet)]
    parts = [
        part.to_ndarray()[0] for frame in [*frames, None] for part in resampler.resample(frame)
    ]
    decoded = np.concatenate(parts)
    return decoded
