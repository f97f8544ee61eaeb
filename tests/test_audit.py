import csv
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from earmark.api import AuditTotals, Filter, InvalidInputError, NotFoundError, Stored
from earmark.clients import Client
from earmark.clients.cli import main
from earmark.index import Index
from earmark.server.serving import Server
from examples import sounds
from tests.conftest import build_library, concatenate_audio, cut_excerpt
from training import effects

MONDAY = datetime(2026, 3, 2, 9, tzinfo=UTC)
DISCLAIMER = cut_excerpt(build_library()["high/0"], 0, 6)
OTHER_VERSION = cut_excerpt(build_library()["high/1"], 0, 6)
SPEECH = build_library()["low/0"]
AGENT = Filter(channel=2, since=MONDAY, until=MONDAY + timedelta(days=1))


def create_call(*parts):
    agent = concatenate_audio(*parts)
    return np.stack([np.resize(build_library()["low/1"], len(agent)), agent])


@pytest.fixture(scope="module")
def call_server(tmp_path_factory):
    intro, long_intro = cut_excerpt(SPEECH, 0, 3), cut_excerpt(SPEECH, 0, 14)
    recordings = {
        "=played": create_call(intro, DISCLAIMER),
        "partial": create_call(intro, cut_excerpt(DISCLAIMER, 0, 3)),
        "restarted": create_call(cut_excerpt(DISCLAIMER, 0, 2.5), long_intro, DISCLAIMER),
        "late": create_call(long_intro, DISCLAIMER),
        "missing": create_call(long_intro),
        "other version": create_call(intro, OTHER_VERSION),
        "mono": concatenate_audio(intro, DISCLAIMER),
    }
    with Index(tmp_path_factory.mktemp("calls")) as index, Server(index) as server:
        index.create_collection("default", split_channels=True)
        for id, samples in recordings.items():
            index.add(samples, id=id, sample_rate=8000, recorded_at=MONDAY, labels={"team": "a"})
        index.add(create_call(intro), id="untimed", sample_rate=8000)
        index.add(create_call(intro), id="old", sample_rate=8000, recorded_at=MONDAY.replace(day=1))
        truncated = sounds.encode_wav(concatenate_audio(long_intro, DISCLAIMER))[:100_000]
        index.add(truncated, id="truncated")
        server.index = index
        yield server


@pytest.fixture(params=["index", "client"])
def calls(request, call_server):
    with Client(call_server.address) as client:
        yield client if request.param == "client" else call_server.index


@pytest.mark.parametrize("speed", [0.91, 0.95, 1.05, 1.09])
def test_audit_finds_music_that_played_at_another_pitch(index, speed):
    jingle = cut_excerpt(build_library()["music/0"], 2, 10)
    played = concatenate_audio(cut_excerpt(SPEECH, 0, 3), effects.change_speed(jingle, speed))
    index.add(played, id="played", sample_rate=8000)
    index.add(SPEECH, id="without", sample_rate=8000)
    rows = index.audit(jingle, sample_rate=8000).rows
    assert [row.status for row in rows] == ["played", "missing"]
    assert rows[0].start_seconds == pytest.approx(3, abs=0.2)


def test_audit_gives_every_recording_in_scope_a_status(calls):
    report = calls.audit(DISCLAIMER, sample_rate=8000, filter=AGENT)
    rows = {row.id: row for row in report.rows}
    assert [(row.id, row.status, row.reason) for row in report.rows] == [
        ("=played", "played", ""),
        ("late", "played", ""),
        ("missing", "missing", ""),
        ("mono", "unchecked", "no such channel: the recording has 1"),
        ("other version", "missing", ""),
        ("partial", "partial", ""),
        ("restarted", "played", ""),
        ("truncated", "unchecked", "no recorded time"),
        ("untimed", "unchecked", "no recorded time"),
    ]
    assert report.totals == AuditTotals(played=3, partial=1, missing=2, unchecked=3)
    played = rows["=played"]
    assert (played.labels, played.recorded_at, played.channel) == ({"team": "a"}, MONDAY, 2)
    assert played.start_seconds == pytest.approx(3, abs=0.3)
    assert (played.start_time - MONDAY).total_seconds() == pytest.approx(3, abs=0.3)
    assert rows["restarted"].start_seconds == pytest.approx(16.5, abs=0.3)
    assert rows["partial"].coverage == pytest.approx(0.5, abs=0.1)
    assert (rows["missing"].coverage, rows["missing"].start_seconds) == (0, None)


def test_audit_accepts_versions_and_counts_only_early_clips(calls):
    stored_version = Stored("other version", start_seconds=3, channel=2)
    report = calls.audit(
        DISCLAIMER, stored_version, sample_rate=8000, within_seconds=10, filter=AGENT
    )
    rows = {row.id: row for row in report.rows}
    assert [(rows[id].status, rows[id].version) for id in ("=played", "other version")] == [
        ("played", 1),
        ("played", 2),
    ]
    assert (rows["late"].status, rows["late"].coverage) == ("missing", 0)
    assert "after the first 10 s" in rows["late"].reason
    assert rows["late"].start_seconds == pytest.approx(14, abs=0.3)
    assert rows["restarted"].status == "partial"


def test_lacking_marks_recordings_that_could_not_be_checked(calls):
    def get_reasons(filter):
        findings = calls.search_all(DISCLAIMER, sample_rate=8000, lacking=True, filter=filter)
        return {finding.id: finding.unchecked.partition(":")[0] for finding in findings}

    ids = ["=played", "missing", "mono", "truncated", "misspelt"]
    expected = {"missing": "", "truncated": "corrupt file", "misspelt": "not in the index"}
    assert get_reasons(Filter(ids)) == expected
    without_channel = dict.fromkeys(["mono", "truncated"], "no such channel")
    assert get_reasons(Filter(ids, channel=2)) == expected | without_channel


def test_audit_and_lacking_reject_empty_scope(calls):
    options = {"sample_rate": 8000, "filter": Filter(labels={"team": "misspelt"})}
    with pytest.raises(NotFoundError, match="passes the filter"):
        calls.audit(DISCLAIMER, **options)
    with pytest.raises(NotFoundError, match="passes the filter"):
        list(calls.search_all(DISCLAIMER, lacking=True, **options))
    assert list(calls.search_all(DISCLAIMER, **options)) == []


def test_audit_and_lacking_name_why_a_clip_is_unsearchable(calls):
    seconds = np.arange(3 * 32000) / 32000
    chirps = np.sin(2 * np.pi * (7000 * seconds + 100 * np.sin(14 * seconds)))
    clips = {
        "silence": 0 * seconds,
        "steady tone": 0.5 * np.sin(2 * np.pi * 440 * seconds),
        "above 4 kHz": 0.5 * chirps * np.sin(5 * seconds) ** 2,
    }
    for reason, clip in clips.items():
        with pytest.raises(InvalidInputError, match=f"^version 2: .*{reason}"):
            calls.audit(sounds.encode_wav(DISCLAIMER), sounds.encode_wav(clip, 32000))
        with pytest.raises(InvalidInputError, match=reason):
            list(calls.search_all(clip, sample_rate=32000, lacking=True))
    with pytest.raises(InvalidInputError, match="number of clips"):
        calls.audit()


def test_audit_command_writes_json_csv_and_totals(call_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("clip.wav").write_bytes(sounds.encode_wav(DISCLAIMER))
    command = ["audit", "clip.wav", "--label", "team=a", "--server", call_server.address]
    result = CliRunner().invoke(main, [*command, "--json", "--csv", "audit.csv"])
    *lines, last_line = map(json.loads, result.stdout.splitlines())
    assert last_line == {"totals": {"played": 4, "partial": 1, "missing": 2, "unchecked": 0}}
    assert (lines[0]["clip"], lines[0]["labels"]) == ("clip.wav", {"team": "a"})
    rows = list(csv.DictReader(Path("audit.csv").read_text().splitlines()))
    assert [row["status"] for row in rows] == [line["status"] for line in lines]
    assert (rows[0]["id"], rows[0]["label:team"]) == ("'=played", "a")
    assert CliRunner().invoke(main, command).stdout.split()[-4:] == ["4", "1", "2", "0"]


def test_audit_joins_a_resumed_clip_but_not_reversed_fragments(index):
    clip = cut_excerpt(build_library()["high/0"], 0, 12)
    halves, pause = np.split(clip, 2), cut_excerpt(build_library()["music/0"], 0, 4)
    for id, (first, second) in {"resumed": halves, "reversed": halves[::-1]}.items():
        index.add(concatenate_audio(SPEECH[:24000], first, pause, second), id=id, sample_rate=8000)
    for within_seconds in None, 5:
        report = index.audit(clip, sample_rate=8000, within_seconds=within_seconds)
        assert [row.status for row in report.rows] == ["played", "partial"]
