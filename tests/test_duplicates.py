"""`duplicates`: its groups, the ends of their spans, and their export as cut lists."""

import json
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from earmark.api import DuplicateGroup, Filter, Segment
from earmark.clients import cut_lists
from earmark.clients.cli import main
from earmark.index import Index
from earmark.index.matching import pipeline
from earmark.index.queries import duplicates
from earmark.v1 import parts
from examples import sounds
from tests.conftest import add_all, add_bulk, build_library, concatenate_audio, cut_excerpt
from tests.test_complete_answers import NOTICE, synthesise_speech

END_TOLERANCE_SECONDS = 0.45


def get_spans(group):
    return [(segment.id, segment.start_seconds, segment.end_seconds) for segment in group.segments]


def assert_groups(groups, *expected_groups):
    """Each expected group is a list of (id, start_seconds, end_seconds)."""

    def get_sort_key(spans):
        return [id for id, *_ in spans], spans[0][2]

    actual = sorted(map(get_spans, groups), key=get_sort_key)
    expected = sorted(map(sorted, expected_groups), key=get_sort_key)
    assert actual == [
        [
            (id, *(pytest.approx(end, abs=END_TOLERANCE_SECONDS) for end in ends))
            for id, *ends in spans
        ]
        for spans in expected
    ]


def test_duplicates_groups_copies_with_their_spans(archive):
    song, story = build_library()["music/2"], build_library()["low/3"]
    quote = cut_excerpt(story, 9, 7)
    add_bulk(
        archive,
        {
            "song": song,
            "noisy song": sounds.add_noise(song[333:], 15),
            "story": story,
            "quote": concatenate_audio(synthesise_speech(0, 3), quote, synthesise_speech(1, 3)),
            "echo": np.tile(synthesise_speech(2, 4), 2),
            "alone": synthesise_speech(3, 9),
        },
    )
    groups = archive.duplicates()
    assert_groups(
        groups, [("song", 0, 20), ("noisy song", 0, 20)], [("story", 9, 16), ("quote", 3, 10)]
    )
    assert groups[0].duration_seconds > groups[1].duration_seconds
    assert [len(group.segments) for group in archive.duplicates(min_seconds=10)] == [2]
    assert archive.duplicates(filter=Filter(ids=["song", "story"])) == []


def test_duplicates_scans_once_for_greeting_in_every_call(client, monkeypatch):
    monkeypatch.setattr(duplicates, "_MAX_CANDIDATE_LIMIT", pipeline.CANDIDATE_LIMIT)
    scans, scan = [], pipeline.scan_window
    monkeypatch.setattr(pipeline, "scan_window", lambda *a: scans.append(a[2].content) or scan(*a))
    monkeypatch.setattr(parts, "_PART_MEMBERS", 7)
    calls = {
        str(n): concatenate_audio(sounds.add_noise(NOTICE, 20, n), synthesise_speech(n, 9))
        for n in range(60)
    }
    calls |= {"again": calls["0"], "again too": calls["40"]}
    add_bulk(client, calls)
    assert_groups(
        client.duplicates(),
        [(id, 0, 4) for id in calls],
        [("0", 0, 13), ("again", 0, 13)],
        [("40", 0, 13), ("again too", 0, 13)],
    )
    assert len(set(map(id, scans))) == 1


@pytest.mark.parametrize("order", [1, -1])
def test_duplicates_does_not_chain_through_mix(index, order):
    voice, music = build_library()["low/0"], build_library()["music/0"]
    recordings = [("mix", voice + music), ("music", music), ("voice", voice)]
    add_all(index, dict(recordings[::order]))
    assert_groups(
        index.duplicates(), [("mix", 0, 20), ("music", 0, 20)], [("mix", 0, 20), ("voice", 0, 20)]
    )


@pytest.mark.parametrize("order", [1, -1])
def test_duplicates_reports_looped_track_once(index, order):
    track = np.tile(cut_excerpt(build_library()["music/1"], 0, 5), 8)
    preview = cut_excerpt(track, 11, 12)
    recordings = [("track", track), ("copy", sounds.add_noise(track, 25)), ("preview", preview)]
    add_all(index, dict(recordings[::order]))
    with_preview, whole = index.duplicates()
    assert_groups([whole], [("copy", 0, 40), ("track", 0, 40)])
    assert [segment.id for segment in with_preview.segments] == ["copy", "preview", "track"]
    assert with_preview.duration_seconds == pytest.approx(12, abs=END_TOLERANCE_SECONDS)


@pytest.mark.parametrize("order", [1, -1])
def test_duplicates_reports_every_occurrence_of_advert(index, order):
    advert = synthesise_speech(7, 6)
    episode = concatenate_audio(
        synthesise_speech(8, 3), advert, synthesise_speech(9, 8), np.tile(advert, 3)
    )
    add_all(index, dict([("advert", advert), ("episode", episode)][::order]))
    occurrences = [("episode", start, start + 6) for start in (3, 17, 23, 29)]
    assert_groups(index.duplicates(), [("advert", 0, 6), *occurrences])


@pytest.mark.parametrize("order", [1, -1])
def test_duplicates_separates_parts_of_variable_length_intro(index, order):
    opening, middle, closing = (synthesise_speech(20 + n, 5) for n in range(3))
    intros = [[opening, closing]] * 2 + [[opening, middle, closing]] * 2
    episodes = [
        (str(n), concatenate_audio(synthesise_speech(n, n + 1), *intro, synthesise_speech(n + 9)))
        for n, intro in enumerate(intros)
    ]
    add_all(index, dict(episodes[::order]))
    assert_groups(
        index.duplicates(),
        [("0", 1, 6), ("1", 2, 7), ("2", 3, 8), ("3", 4, 9)],
        [("0", 6, 11), ("1", 7, 12), ("2", 13, 18), ("3", 14, 19)],
        [("0", 1, 11), ("1", 2, 12)],
        [("2", 3, 18), ("3", 4, 19)],
    )


def test_duplicates_bounds_groups_of_overlapping_excerpts(index):
    music, rng = sounds.synthesise_music(5, 30), np.random.default_rng(0)
    calls = {str(n): cut_excerpt(music, rng.uniform(0, 10), rng.uniform(10, 20)) for n in range(24)}
    add_bulk(index, calls)
    groups = index.duplicates()
    assert {segment.id for group in groups for segment in group.segments} == set(calls)
    assert len(groups) < len(calls)


def probe_metadata(path):
    command = ["ffprobe", "-v", "error", "-show_chapters", "-show_format", "-of", "json", path]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_duplicates_command_exports_edl_and_chapters(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = concatenate_audio(synthesise_speech(0, 3), NOTICE, synthesise_speech(1, 3))
    second = concatenate_audio(NOTICE, synthesise_speech(2, 5))
    with Index("index") as index:
        add_all(index, {"/shows/one.mp3": first, "/shows/two.mp3": second, "copy": second})
    arguments = ["duplicates", "--index", "index", "--edl", "cuts", "--chapters", "cuts"]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    for stem, expected in ("one", [3, 7, 0]), ("two", [0, 4, 0]):
        actual = np.loadtxt(f"cuts/{stem}.edl")
        np.testing.assert_allclose(actual, expected, atol=END_TOLERANCE_SECONDS)
    chapters = probe_metadata("cuts/one.ffmetadata")["chapters"]
    assert [chapter["tags"]["title"] for chapter in chapters] == ["Content", "Group 1", "Content"]
    ends = [float(chapter["end_time"]) for chapter in chapters]
    np.testing.assert_allclose(ends, [3, 7, 10], atol=END_TOLERANCE_SECONDS)


def test_cut_lists_keep_unusual_ids_as_text(tmp_path):
    ids = ["a/x.wav", "b/X.mp3", "../..", "k=v;#\\\n[CHAPTER]\rSTART=1", "é" * 300, "-y", "end\\"]
    group = DuplicateGroup([Segment(id, 1, 3) for id in ids], 2)
    cut_lists.write_ffmetadata(cut_lists.build_chapters([group], lambda _: 9), tmp_path / "cuts")
    results = [probe_metadata(path) for path in tmp_path.rglob("*.ffmetadata")]
    comments = {result["format"]["tags"]["comment"] for result in results}
    assert comments == {f"{id} (Earmark id)" for id in ids}
    assert [len(result["chapters"]) for result in results] == [3] * len(ids)
