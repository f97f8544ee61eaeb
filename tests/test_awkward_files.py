"""The files of `make_awkward`, through each interface. Only making them needs ffmpeg."""

import json
import os
import shutil
import subprocess
import sys

import grpc
import pytest
from click.testing import CliRunner

from earmark.api import InvalidInputError, LiveAudio
from earmark.api.requests import get_path_id
from earmark.clients.cli import main
from earmark.v1 import earmark_pb2 as pb
from earmark.v1.earmark_pb2_grpc import EarmarkStub
from examples import sounds
from tests.conftest import build_library, cut_excerpt, get_offset_seconds, search_samples

FFMPEG = shutil.which("ffmpeg")
SOURCE = build_library()["low/1"]
EXPECTED_ERRORS = {
    "empty.wav": "empty",
    "header_only.wav": "no samples",
    "text.wav": "not a readable audio file",
    "no_audio.mp4": "no audio stream",
    "list.ffconcat": "playlist",
    "list.m3u8": "playlist",
    "nan_inf.wav": "NaN",
}
# File name -> (duration in seconds, whether it has decode errors).
EDGE_CASES = {
    "silence.wav": (10, False),
    "20ms.wav": (0.02, False),
    "truncated.mp3": (5, True),
    "truncated.flac": (5, True),
    "dropout.ts": (10, True),
    "stale_sizes.wav": (10, True),
    "chained_rate_change.ogg": (20, False),
    "tone.wav": (10, False),
}


@pytest.fixture(scope="module")
def audio_directory(tmp_path_factory):
    if not FFMPEG:
        stop_test = pytest.fail if os.environ.get("CI") else pytest.skip
        stop_test("ffmpeg is not on PATH: install it to generate these tests' audio files")
    directory = tmp_path_factory.mktemp("awkward")
    (directory / "source.wav").write_bytes(sounds.encode_wav(SOURCE))
    command = [sys.executable, "-m", "tests.make_awkward", directory / "source.wav", directory]
    subprocess.run(command, check=True, capture_output=True)
    return directory


@pytest.fixture(autouse=True)
def clear_path_variable(audio_directory, monkeypatch):
    monkeypatch.setenv("PATH", "")


def add_by_cli(server, client, paths):
    result = CliRunner().invoke(
        main, ["add", *map(str, paths), "--server", server.address, "--json"]
    )
    return {line["id"]: line.get("error") for line in map(json.loads, result.stdout.splitlines())}


def add_by_client(server, client, paths):
    return {result.id: result.error and str(result.error) for result in client.add_many(paths)}


def add_by_stub(server, client, paths):
    errors = dict.fromkeys(map(get_path_id, paths))
    with grpc.insecure_channel(server.address) as channel:
        for id, path in zip(errors, paths, strict=True):
            audio = pb.Audio(content=path.read_bytes(), filename=id)
            try:
                EarmarkStub(channel).AddRecording(pb.AddRecordingRequest(id=id, audio=audio))
            except grpc.RpcError as error:
                errors[id] = error.details()
    return errors


@pytest.mark.parametrize("add", [add_by_cli, add_by_client, add_by_stub])
def test_add_indexes_valid_files_and_rejects_invalid_files(audio_directory, server, client, add):
    same = sorted((audio_directory / "same").iterdir())
    errors = add(
        server, client, [*same, *(audio_directory / "refuse" / name for name in EXPECTED_ERRORS)]
    )
    for name, cause in EXPECTED_ERRORS.items():
        assert cause in errors.pop(str(audio_directory / "refuse" / name))
    assert errors == dict.fromkeys(map(get_path_id, same)) and len(same) == 54
    assert {item.id: item.damage for item in client.list() if item.damage} == {}
    offsets = {
        m.id: get_offset_seconds(m)
        for m in search_samples(client, cut_excerpt(SOURCE, 6, 3), top_k=99)
    }
    assert offsets == pytest.approx(dict.fromkeys(errors, 6), abs=0.15)


def test_search_accepts_each_file_as_clip(audio_directory, filled):
    for result in filled.search_batch(sorted((audio_directory / "same").iterdir())):
        (match,) = result.matches
        assert (match.id, get_offset_seconds(match)) == ("low/1", pytest.approx(0, abs=0.15))


@pytest.mark.parametrize("name", EDGE_CASES)
def test_add_reports_duration_and_decode_errors_of_edge_case(audio_directory, client, name):
    recording = client.add(audio_directory / "edge" / name)
    seconds, has_decode_errors = EDGE_CASES[name]
    assert recording.duration_seconds == pytest.approx(seconds, rel=0.12)
    assert bool(recording.damage) == has_decode_errors
    if seconds > 1 and name not in ("silence.wav", "tone.wav"):
        start = min(seconds, 10) - 3
        assert get_offset_seconds(
            search_samples(client, cut_excerpt(SOURCE, start, 2))[0]
        ) % 10 == pytest.approx(start, abs=0.1)


def test_monitor_rejects_playlist(audio_directory, index, monkeypatch):
    monkeypatch.chdir(audio_directory / "refuse")
    for name in "list.ffconcat", "list.m3u8":
        with pytest.raises(InvalidInputError, match="playlist"):
            list(index.monitor(LiveAudio([(audio_directory / "refuse" / name).read_bytes()], name)))


def test_search_decodes_dts_in_short_wav(tmp_path, filled):
    (tmp_path / "plain.wav").write_bytes(
        sounds.encode_wav(cut_excerpt(build_library()["music/0"], 2, 2))
    )
    for arguments in (
        "-i plain.wav -ar 44100 -ac 2 -c:a dca -strict -2 -f spdif bursts",
        "-f s16le -ar 44100 -ac 2 -i bursts dts.wav",
    ):
        subprocess.run([FFMPEG, "-loglevel", "error", *arguments.split()], cwd=tmp_path, check=True)
    assert filled.search(tmp_path / "dts.wav").matches[0].id == "music/0"
