"""Opens a container with the FFmpeg in PyAV, and reads its tracks' metadata."""

import io
from pathlib import PurePath
from typing import Any, cast

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from earmark.api.errors import InvalidInputError
from earmark.index.audio import headers
from earmark.index.audio.parts import FilePart, Part

# Self-contained formats. Playlists and concat scripts would open other files.
_FORMATS = (
    "aac,ac3,adx,aiff,amr,ape,asf,au,avi,avr,bonk,caf,dhav,dsf,dss,dts,dtshd,dv,eac3,flac,flv,gxf,"
    "iff,ilbc,ircam,live_flv,loas,lxf,matroska,mlp,mmf,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,"
    "nistsphere,nsp,nsv,nut,ogg,oma,osq,pvf,qcp,qoa,rka,rm,shn,sox,spdif,swf,tak,truehd,tta,voc,"
    "vqf,w64,wav,wtv,wv,wve,xwma"
)
# Extension -> (demuxer, sample rate) of telephony files that have no header.
_HEADERLESS = {
    ".ulaw": ("mulaw", 8000), ".ul": ("mulaw", 8000), ".mulaw": ("mulaw", 8000),
    ".alaw": ("alaw", 8000), ".al": ("alaw", 8000),
    ".sln": ("s16le", 8000), ".sln16": ("s16le", 16000), ".sln48": ("s16le", 48000),
    ".gsm": ("gsm", 8000), ".g722": ("g722", 16000), ".g729": ("g729", 8000),
}  # fmt: skip
# Formats whose header has the exact duration of each track.
_EXACT_DURATION_FORMATS = {"aiff", "ape", "caf", "flac", "mov", "tak", "tta", "wv"}
# Formats that store the duration of the whole file, or whose size determines it.
_FILE_DURATION_FORMATS = {"asf", "flv", "matroska"}
_CONSTANT_BIT_RATE_FORMATS = {"au", "nistsphere", "voc", "w64", "wav"} | {
    demuxer for demuxer, _ in _HEADERLESS.values()
}
_SMALL_FILE_BYTES = 1 << 19
_MAX_PMT_DISTANCE_BYTES = 4 << 20


def open_container(
    part: Part, filename: str, decode_errors: list[str], probed_format: str = ""
) -> InputContainer:
    """Open `part`. The extension of `filename` identifies a format that has no header.

    `probed_format` is the format of the stream that has `part`, if that is known.
    """
    options = {
        "protocol_whitelist": "none",
        "format_whitelist": _FORMATS,
        "max_size": "32768",  # With max_probe_packets, about ten times faster on WAV.
        "max_probe_packets": "1",
        "correct_ts_overflow": "0",  # It would take a reset for a wrap-around 26 hours later.
    }
    demuxer, header = None, b""
    if isinstance(part, FilePart):
        header = part.read(headers.HEADER_BYTES)
        headers.check_size(part, header, decode_errors)
        if header.startswith((b"RIFF", b"RF64", b"BW64")):
            demuxer = "wav" if header[8:12] == b"WAVE" else None  # Probing takes a millisecond.
            options["ignore_length"] = str(int(headers.has_stale_size(part, header, decode_errors)))
            # FFmpeg probes the first packet for DTS or AC-3 under a PCM header: neither is mono.
            if headers.is_mono_wav(header) and part.seek(0, io.SEEK_END) < _SMALL_FILE_BYTES:
                options["max_size"] = "8192"
        part.seek(0)
    else:  # The defaults would read a minute of a stream that starts inside a frame.
        options |= {"formatprobesize": "8192", "probesize": "4096", "max_size": "2048"}
        options["ignore_length"] = "1"  # The size in a live WAV header is a placeholder.
        if (
            probed_format == "mpegts"
        ):  # Read as far as the first PMT, however much video precedes it.
            options |= {"probesize": str(_MAX_PMT_DISTANCE_BYTES), "analyzeduration": "100000"}
    headerless = _HEADERLESS.get(PurePath(filename).suffix.lower())
    if headerless and not header.startswith(b"RIFF"):
        demuxer = options["format_whitelist"] = headerless[0]
        options["sample_rate"] = str(headerless[1])
    try:
        container: InputContainer = av.open(cast(Any, part), "r", format=demuxer, options=options)
    except av.FFmpegError as error:
        raise InvalidInputError(
            "not a readable audio file: its format is unknown, its header is corrupt, or it is"
            " a playlist that only points at other files"
        ) from error
    return container


def get_format_name(container: InputContainer) -> str:
    """Return the first of the demuxer's names, such as `mov` for MP4."""
    return container.format.name.partition(",")[0]


def list_tracks(container: InputContainer) -> list[av.AudioStream]:
    """Return the audio tracks that have a decoder, in the file's order. There is at least one."""
    if not (tracks := [track for track in container.streams.audio if track.codec_context]):
        raise InvalidInputError("the file has no audio stream that can be decoded")
    return tracks


def get_default_track(tracks: list[av.AudioStream]) -> av.AudioStream:
    """Return the first track that is marked as a default, or else the first."""
    return next((track for track in tracks if Disposition.default in track.disposition), tracks[0])


def list_synchronised_streams(container: InputContainer, track: av.AudioStream) -> list[Stream]:
    """Return the other audio and video streams that have the time base of `track`."""
    programs = (program.streams for program in container.programs if track in program.streams)
    return [
        stream
        for stream in next(programs, container.streams)
        if stream is not track
        and stream.type in ("audio", "video")
        and not stream.disposition & Disposition.attached_pic
    ]


def convert_to_seconds(ticks: int | None, stream: Stream) -> float:
    """Convert a count of the stream's time base to seconds. None counts as 0."""
    return float((ticks or 0) * (stream.time_base or 0))


def get_track_seconds(container: InputContainer, track: av.AudioStream) -> float:
    """Return the duration of `track` if the header declares it exactly, or else 0."""
    format_name = get_format_name(container)
    is_exact = format_name in _EXACT_DURATION_FORMATS
    if (
        format_name == "mp3" and track.start_time
    ):  # Only a Xing header, which counts frames, sets it.
        # FFmpeg estimates from the bit rate instead if the file is longer than that header says.
        is_exact = container.bit_rate < 0.98 * (track.codec_context.bit_rate or 0)
    return convert_to_seconds(track.duration, track) if is_exact else 0


def get_min_file_seconds(container: InputContainer, track: av.AudioStream) -> float:
    """Return a lower bound on the duration that the file declares, or 0 if it declares none."""
    format_name, seconds = get_format_name(container), (container.duration or 0) / av.time_base
    if format_name in _CONSTANT_BIT_RATE_FORMATS and (bit_rate := track.codec_context.bit_rate):
        return min(seconds, 8 * (container.size or 0) / bit_rate)
    # In Ogg, only Opus has a start time to subtract from the last granule position.
    is_ogg_opus = (format_name, track.codec_context.name) == ("ogg", "opus")
    if (
        not (format_name in _FILE_DURATION_FORMATS or is_ogg_opus)
        or container.duration_estimation_method == "bitrate"
    ):
        seconds = get_track_seconds(container, track)
    # Some muxers measure the duration from timestamp 0, not from the first timestamp.
    return seconds - max(0, container.start_time or 0) / av.time_base
