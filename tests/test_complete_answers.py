"""`search_all`: which recordings contain a clip, and which lack it."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from earmark.api import Filter, InvalidInputError, Stored
from earmark.index.backend import exhaustive
from earmark.v1 import parts
from examples import sounds
from tests.conftest import add_all, add_bulk, build_library, concatenate_audio, cut_excerpt

NOTICE = cut_excerpt(build_library()["high/1"], 2, 4)


def synthesise_speech(seed, seconds=2):
    return sounds.synthesise_voice(1000 + seed, seconds, pitch=100 + seed % 90)


def test_search_all_partitions_filtered_recordings(archive, monkeypatch):
    monkeypatch.setattr(exhaustive, "_BATCH_STEPS", 300)
    monkeypatch.setattr(parts, "_PART_MEMBERS", 7)
    calls = archive.create_collection("calls", split_channels=True)
    with_notice = {
        f"with/{n}": np.stack(
            [
                synthesise_speech(n, 6),
                concatenate_audio(synthesise_speech(-n), sounds.add_noise(NOTICE, 15, n)),
            ]
        )
        for n in range(30)
    }
    without_notice = {
        "cut off": concatenate_audio(synthesise_speech(50), NOTICE[:12000]),
        "silent": np.zeros(99),
        "none": synthesise_speech(51, 9),
    }
    add_bulk(calls, with_notice | without_notice)

    def search_by_id(**options):
        findings = list(calls.search_all(NOTICE, sample_rate=8000, **options))
        assert len(findings) == len({finding.id for finding in findings})
        return {finding.id: finding for finding in findings}

    fractions = []
    matching, lacking = search_by_id(progress=fractions.append), search_by_id(lacking=True)
    assert (set(matching), set(lacking)) == (set(with_notice), set(without_notice))
    assert fractions == sorted(fractions) and fractions[-1] == 1
    for finding in matching.values():
        (match,) = finding.matches
        assert match.channel == 2 and match.start_seconds == pytest.approx(2, abs=0.3)
        assert finding.coverage > 0.9
    assert lacking["cut off"].coverage == pytest.approx(0.375, abs=0.1)
    assert "cut off" in search_by_id(min_coverage=0.2)
    assert set(search_by_id(lacking=True, filter=Filter(channel=1))) == {
        *with_notice,
        *without_notice,
    }
    with pytest.raises(InvalidInputError, match="several channels"):
        list(calls.search_all(Stored("with/0")))
    assert len(list(calls.search_all(Stored("with/0", "", 2, 6, channel=2)))) == 30


def test_coverage_excludes_silence_around_clip(index):
    long = build_library()["low/2"]
    add_all(
        index,
        {
            "whole": concatenate_audio(synthesise_speech(0), long, synthesise_speech(1), long),
            "third": long[:56000],
        },
    )
    (finding,) = index.search_all(concatenate_audio(np.zeros(200_000), long), sample_rate=8000)
    assert (finding.id, len(finding.matches)) == ("whole", 2) and finding.coverage > 0.93


def test_coverage_excludes_muted_part(client):
    disclaimer = cut_excerpt(build_library()["low/1"], 2, 8)
    muted = concatenate_audio(disclaimer[:16000], np.zeros(32000), disclaimer[48000:])
    add_all(
        client, {"call": concatenate_audio(synthesise_speech(0, 5), muted, synthesise_speech(1, 5))}
    )
    (finding,) = client.search_all(disclaimer, sample_rate=8000, min_coverage=0.2)
    assert finding.coverage == pytest.approx(0.5, abs=0.1)


def test_search_all_rejects_unsearchable_clip(archive):
    add_all(archive, {"a": NOTICE})
    whole = sounds.encode_wav(NOTICE)
    for clip, cause in (sounds.encode_wav(np.zeros(16000)), "silence"), (whole[:30000], "damaged"):
        with pytest.raises(InvalidInputError, match=cause):
            list(archive.search_all(clip, lacking=True))


def test_search_all_covers_whole_recording_that_overlaps_time_range(index):
    midnight = datetime(2026, 3, 2, tzinfo=UTC)
    recorded_at = midnight - timedelta(seconds=10)
    index.add(
        concatenate_audio(NOTICE, synthesise_speech(0, 12)),
        id="a",
        sample_rate=8000,
        recorded_at=recorded_at,
    )
    findings = index.search_all(NOTICE, sample_rate=8000, filter=Filter(since=midnight))
    assert [finding.id for finding in findings] == ["a"]
