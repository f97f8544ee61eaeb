"""Runs the commands and the programs of the guides, as they are written, against a server."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from examples import sounds
from tests.conftest import build_library, concatenate_audio, cut_excerpt
from tests.test_decoding import encode
from tests.test_monitor_command import serve_http

DOCS = Path(__file__).parent.parent / "docs"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def run_to_completion(command):
    return subprocess.check_output(command, text=True, input="")


@pytest.fixture
def run_guide(server, tmp_path, monkeypatch):
    """Return a function that runs a page, and gives the output of each command and program."""

    def run_page(page, run_command=run_to_completion):
        lines = (line for block in read_code_blocks(page, "sh") for line in block.splitlines())
        programs = [["bash", "-eo", "pipefail", "-c", line] for line in lines]
        programs += [[sys.executable, "-c", block] for block in read_code_blocks(page, "python")]
        return [run_command(command) for command in programs]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EARMARK_SERVER", server.address)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    return run_page


def read_csv_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def test_call_centre_guide_runs(run_guide, index):
    disclaimer, robocall = (
        cut_excerpt(build_library()["high/0"], 0, 5),
        cut_excerpt(build_library()["low/0"], 0, 5),
    )
    old_disclaimer = cut_excerpt(build_library()["high/1"], 0, 5)
    Path("disclaimer-2025.wav").write_bytes(sounds.encode_wav(old_disclaimer))
    Path("calls").mkdir()
    for call_number in range(1, 5):
        agent, customer = (
            sounds.synthesise_voice(80 + call_number, 8, pitch=200),
            sounds.synthesise_voice(90 + call_number, 8),
        )
        sample_count = 8000 * (5, 2, 5, 0)[call_number - 1]
        agent[:sample_count] = (old_disclaimer if call_number == 3 else disclaimer)[:sample_count]
        if call_number != 3:
            customer[8000:48000] = robocall
        with soundfile.SoundFile(f"calls/{call_number}.wav", "w", 8000, 2, "ULAW") as file:
            file.write(np.stack([agent, customer], 1))
    Path("calls.csv").write_text(*read_code_blocks("call-centre.md", "csv"))
    Path("disclaimer.wav").write_bytes(sounds.encode_wav(disclaimer))
    Path("robocall.wav").write_bytes(sounds.encode_wav(robocall))
    _, _, robocalls, from_a_call, shared, printed = run_guide("call-centre.md")
    audit = read_csv_rows("audit.csv")
    assert [(row["id"], row["status"], row["version"]) for row in audit] == [
        ("call-1", "played", "1"), ("call-2", "partial", "1"), ("call-3", "played", "2"),
    ]  # fmt: skip
    assert float(audit[1]["coverage"]) == pytest.approx(0.4, abs=0.08)
    (match,) = json.loads(robocalls)["matches"]
    assert (match["id"], match["channel"]) == ("call-4", 2)
    assert match["start_time"][:19] in ("2026-03-03T15:00:00", "2026-03-03T15:00:01")
    for output in from_a_call, shared:
        assert re.findall(r"call-\d", output) == ["call-1", "call-2", "call-4"]
    assert "played=2, partial=1, missing=0, unchecked=0" in printed
    assert index.collection("calls").get("call-2").labels["disclaimer"] == "partial"


def test_radio_guide_runs(run_guide):
    adverts = {
        "cars": cut_excerpt(build_library()["high/0"], 0, 10),
        "=tea": cut_excerpt(build_library()["music/0"], 0, 10),
    }
    Path("adverts").mkdir()
    for name, samples in adverts.items():
        Path(f"adverts/{name}.wav").write_bytes(sounds.encode_wav(samples))
    day = concatenate_audio(
        sounds.synthesise_voice(85, 12),
        adverts["cars"],
        adverts["=tea"][:48000],
        sounds.synthesise_voice(86, 9),
    )
    Path("monday.wav").write_bytes(sounds.encode_wav(day))
    Path("stream.mp3").write_bytes(encode("mp3", "libmp3lame", 44100, day))
    with serve_http(lambda _: Path("stream.mp3").read_bytes()) as url:
        (station_list,) = read_code_blocks("radio.md", "csv")
        Path("stations.csv").write_text(re.sub(r"https://\w+\.example", url, station_list))

        def run_command(command):
            command = [word.replace("https://radio.example", url) for word in command]
            if "--stations" not in command[-1]:
                return run_to_completion(command)
            with subprocess.Popen(shlex.split(command[-1]), stderr=subprocess.PIPE) as process:
                running_stations = {b"fm1", b"fm2"}
                while running_stations and (warning := process.stderr.readline()):
                    running_stations.discard(warning.partition(b": disconnected")[0])
                process.terminate()
                assert process.wait() == 0

        _, single, _, _, piped, _, _, printed = run_guide("radio.md", run_command)
    expected = [("cars", pytest.approx(12, abs=0.3)), ("=tea", pytest.approx(22, abs=0.3))]
    piped_records = [json.loads(line) for line in piped.splitlines()]
    logged = [json.loads(line) for line in Path("events.jsonl").read_text().splitlines()]
    for records in (
        [json.loads(line) for line in single.splitlines()],
        *(
            [r for r in logged if (r["stream_id"], r["kind"]) == (name, "final")]
            for name in ("fm1", "fm2")
        ),
        *(read_csv_rows("monday.csv"), piped_records, read_csv_rows("matches.csv")),
    ):
        starts = [(Path(row["id"]).stem, float(row["query_start_seconds"])) for row in records]
        assert sorted(starts, key=lambda pair: pair[1]) == expected
    assert [r["played_fraction"] for r in piped_records] == pytest.approx([1, 0.6], abs=0.05)
    assert read_csv_rows("monday.csv")[1]["query_start_time"].startswith("2026-03-02T00:00:2")
    kinds = [line.split()[:2] for line in printed.splitlines()]
    assert sorted(kinds) == [
        [id, kind] for id in ("fm1@12", "fm1@22") for kind in ("final", "provisional")
    ]
