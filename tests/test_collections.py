"""Collections, channels, clock times, filters and stored queries, embedded and through a server."""

from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from earmark.api import (
    AlreadyExistsError,
    Collection,
    Filter,
    InvalidInputError,
    NewRecording,
    NotFoundError,
    Stored,
)
from earmark.index import Index
from earmark.index.matching import retrieval
from earmark.index.store import recordings, views
from examples import sounds
from tests.conftest import (
    add_all,
    add_bulk,
    build_library,
    concatenate_audio,
    cut_excerpt,
    get_offset_seconds,
    search_samples,
)

NOON = datetime(2026, 3, 1, 12, tzinfo=timezone(timedelta(hours=5.5)))
VOICE, OTHER, MUSIC = (
    build_library()["low/0"],
    build_library()["high/0"],
    build_library()["music/0"],
)
METHODS = ["auto", "two-stage"]


def add_to_noon(seconds):
    return NOON + timedelta(seconds=seconds)


def test_collections_are_isolated(archive):
    first, second = archive.create_collection("a"), archive.create_collection("b")
    add_all(first, {"same id": VOICE})
    add_all(second, {"same id": MUSIC, "more": OTHER})
    clip = cut_excerpt(VOICE, 2, 3)
    assert [len(search_samples(collection, clip)) for collection in (first, second, archive)] == [
        1,
        0,
        0,
    ]
    assert archive.list_collections() == [
        Collection("a", False, 1, 20),
        Collection("b", False, 2, 40),
        Collection("default", False, 0, 0),
    ]
    with pytest.raises(InvalidInputError, match="force"):
        archive.delete_collection("b")
    archive.delete_collection("b", force=True)
    for call in (
        second.stats,
        lambda: add_all(second, {"x": VOICE}),
        lambda: search_samples(second, clip),
    ):
        with pytest.raises(NotFoundError, match="collection named 'b'"):
            call()
    assert list(archive.create_collection("b").list()) == [] and first.stats().recordings == 1
    for name in "", "../a", "a\n", "é":
        with pytest.raises(InvalidInputError, match="name"):
            archive.create_collection(name)


def test_default_collection_persists_and_changes_setting_only_when_empty(archive):
    archive.create_collection("default", split_channels=True)
    add_all(archive, {"a": VOICE})
    archive.create_collection("default", split_channels=True)
    with pytest.raises(AlreadyExistsError, match="apart"):
        archive.create_collection("default")
    archive.delete_collection("default", force=True)
    assert archive.list_collections() == [Collection("default", False, 0, 0)]


@pytest.mark.parametrize("method", METHODS)
def test_split_channels_are_reported_and_filterable(archive, method):
    calls = archive.create_collection("calls", split_channels=True)
    add_bulk(calls, {"stereo": np.stack([VOICE, OTHER]), "mono": OTHER})
    assert [(item.channels, item.duration_seconds) for item in calls.list()] == [(1, 20), (2, 20)]
    assert (calls.stats().recordings, calls.stats().duration_seconds) == (2, 40)

    def search_channels(samples, **conditions):
        matches = search_samples(
            calls, cut_excerpt(samples, 4, 3), method=method, filter=Filter(**conditions)
        )
        return sorted((match.id, match.channel) for match in matches)

    assert search_channels(OTHER) == [("mono", 1), ("stereo", 2)]
    assert (search_channels(OTHER, channel=2), search_channels(VOICE, channel=2)) == (
        [("stereo", 2)],
        [],
    )
    matches = calls.search(Stored("stereo", end_seconds=9), method=method).matches
    assert sorted((m.query_channel, m.id, m.channel) for m in matches) == [
        (1, "stereo", 1),
        (2, "mono", 1),
        (2, "stereo", 2),
    ]
    assert calls.similar(id="mono").neighbours[0].channel == 2
    clusters = calls.cluster().clusters
    assert [[(s.id, s.channel) for s in c.segments] for c in clusters] == [
        [("mono", 1), ("stereo", 2)],
        [("stereo", 1)],
    ]
    with pytest.raises(InvalidInputError, match="mixes channels"):
        search_samples(archive, VOICE, filter=Filter(channel=1))
    calls.delete("stereo")
    assert (search_channels(OTHER), search_channels(VOICE)) == ([("mono", 1)], [])


def test_match_times_use_elapsed_time_across_dst(archive):
    before_the_change = datetime(2026, 3, 29, 1, 59, 55, tzinfo=ZoneInfo("Europe/Paris"))
    archive.add(VOICE, id="a", sample_rate=8000, recorded_at=before_the_change)
    assert archive.get("a").recorded_at.isoformat() == "2026-03-29T01:59:55+01:00"
    (match,) = search_samples(archive, cut_excerpt(VOICE, 10, 3))
    expected = datetime(2026, 3, 29, 1, 0, 5, tzinfo=UTC)
    assert abs(match.start_time - expected) < timedelta(seconds=0.03)
    assert match.query_start_time is None
    archive.update("a", recorded_at=NOON)
    assert abs(
        search_samples(archive, cut_excerpt(VOICE, 10, 3))[0].end_time - add_to_noon(13)
    ) < timedelta(seconds=0.03)
    with pytest.raises(InvalidInputError, match="time zone"):
        archive.add(VOICE, id="b", sample_rate=8000, recorded_at=datetime(2026, 1, 1))


FILTERS = [
    (Filter(ids=["a/1", "b\0", "nobody"]), ["a/1", "b\0"]),
    (Filter(ids=[]), []),
    (Filter(ids=["b"]), []),
    (Filter(id_prefix="a/"), ["a/1", "a/2"]),
    (Filter(id_prefix="%"), []),
    (Filter(labels={"team": "x"}), ["a/1", "b\0"]),
    (Filter(labels={"team": "x", "n": ""}), ["b\0"]),
    (Filter(labels={"team": "X"}), []),
    (Filter(since=add_to_noon(100)), ["a/2"]),
    (Filter(until=add_to_noon(100)), ["a/1"]),
    (Filter(since=add_to_noon(1), until=add_to_noon(103), labels={"team": "y"}), ["a/2"]),
]


@pytest.mark.parametrize("indexed", [False, True])
def test_filters_apply_to_every_call(archive, monkeypatch, indexed):
    if indexed:  # The plans that a large catalogue gets.
        monkeypatch.setattr(views, "_MAX_SCANNED_SLOTS", 0)
        monkeypatch.setattr(recordings, "_MAX_RARE_LABEL_COUNT", 1)
    clip = cut_excerpt(VOICE, 0, 4)
    items = [
        NewRecording.of(
            clip, id=id, sample_rate=8000, labels=labels, recorded_at=time, replace=True
        )
        for id, labels, time in [
            ("a/1", {"team": "x"}, NOON),
            ("a/2", {"team": "y"}, add_to_noon(100)),
            ("b\0", {"team": "x", "n": ""}, None),
        ]
    ]
    for selection, expected in FILTERS:
        archive.add_many(items)
        results = [
            [item.id for item in archive.list(filter=selection)],
            *(
                [m.id for m in search_samples(archive, clip, method=method, filter=selection)]
                for method in METHODS
            ),
            [
                finding.id
                for finding in archive.search_all(clip, sample_rate=8000, filter=selection)
            ],
            [n.id for n in archive.similar(clip, sample_rate=8000, filter=selection).neighbours],
            [
                id
                for cluster in archive.cluster(filter=selection).clusters
                for id in cluster.members
            ],
        ]
        assert [sorted(ids) for ids in results] == [expected] * 6, selection
        assert archive.delete_many(selection) == len(expected)
        assert {item.id for item in archive.list()} == {"a/1", "a/2", "b\0"} - set(expected)
    for invalid in Filter(), Filter(channel=1):
        with pytest.raises(InvalidInputError, match="filter"):
            archive.delete_many(invalid)


@pytest.mark.parametrize("max_exact_rows", [0, 10**9])
def test_filter_finds_weak_match_among_stronger_excluded_ones(index, monkeypatch, max_exact_rows):
    monkeypatch.setattr(retrieval, "MAX_EXACT_ROWS", max_exact_rows)
    clip = cut_excerpt(VOICE, 3, 3)
    add_bulk(
        index, {**dict.fromkeys(map(str, range(120)), clip), "poor": sounds.add_noise(clip, 8)}
    )
    (match,) = search_samples(index, clip, top_k=1, filter=Filter(id_prefix="poor"))
    unfiltered = {m.id: m.confidence for m in search_samples(index, clip, top_k=999)}
    assert (match.id, match.confidence) == ("poor", pytest.approx(unfiltered["poor"], abs=0.01))


@pytest.mark.parametrize("method", METHODS)
def test_time_filter_selects_occurrence_within_recording(index, method):
    jingle = cut_excerpt(MUSIC, 0, 4)
    show = concatenate_audio(jingle, VOICE, sounds.add_noise(jingle, 30), OTHER, jingle)
    index.add(show, id="day", sample_rate=8000, recorded_at=NOON)
    (match,) = search_samples(
        index, jingle, method=method, filter=Filter(since=add_to_noon(10), until=add_to_noon(40))
    )
    assert get_offset_seconds(match) == pytest.approx(24, abs=0.05)


def test_update_changes_labels_and_filter_results(archive):
    archive.add(
        VOICE, id="a", sample_rate=8000, labels={"retained": "1", "removed": "2", "state": "new"}
    )
    done = Filter(labels={"state": "done"})
    assert search_samples(archive, cut_excerpt(VOICE, 1, 2), filter=done) == []
    updated = archive.update("a", labels={"state": "done"}, remove_labels=["removed", "absent"])
    assert updated.labels == {"retained": "1", "state": "done"} and archive.get("a") == updated
    assert len(search_samples(archive, cut_excerpt(VOICE, 1, 2), filter=done)) == 1
    with pytest.raises(InvalidInputError, match="at most 64"):
        archive.update("a", labels={str(n): "" for n in range(63)})
    with pytest.raises(NotFoundError):
        archive.update("b", labels={"a": "b"})
    assert archive.get("a") == updated


@pytest.mark.parametrize("method", METHODS)
def test_search_accepts_stored_span_from_another_collection(archive, method):
    archive.create_collection("source").add(VOICE, id="a", sample_rate=8000, recorded_at=NOON)
    add_all(archive, {"copy": concatenate_audio(OTHER[:12345], sounds.add_noise(VOICE, 30))})
    good, bad = Stored("a", "source", 6.4, 10), Stored("a", "source", 21)
    result, *failed = archive.search_batch([good, bad, Stored("a"), b"junk"], method=method)
    (match,) = result.matches
    assert (match.query_start_seconds, match.query_end_seconds) == pytest.approx(
        (6.4, 10), abs=0.13
    )
    assert get_offset_seconds(match) == pytest.approx(12345 / 8000, abs=0.02)
    assert abs(match.query_start_time - add_to_noon(6.4)) < timedelta(seconds=0.13)
    assert [type(failure.error) for failure in failed] == [
        InvalidInputError,
        NotFoundError,
        InvalidInputError,
    ]


def test_search_collection_reports_each_source_recording(archive):
    shows = archive.create_collection("shows")
    add_all(archive, {"advert": cut_excerpt(MUSIC, 0, 6)})
    add_all(
        shows,
        {
            "twice": concatenate_audio(
                VOICE, cut_excerpt(MUSIC, 0, 6), OTHER, cut_excerpt(MUSIC, 0, 6)
            ),
            "none": VOICE,
        },
    )
    fractions = []
    start_seconds = {
        result.id: sorted(match.query_start_seconds for match in result.matches)
        for result in archive.search_collection("shows", progress=fractions.append)
    }
    assert (
        start_seconds == {"twice": pytest.approx([20, 46], abs=0.2), "none": []}
        and fractions[-1] == 1
    )
    filtered = archive.search_collection("shows", source_filter=Filter(ids=["none"]))
    assert [result.id for result in filtered] == ["none"]


def test_compaction_preserves_collections_channels_and_times(tmp_path):
    with Index(tmp_path) as index:
        calls = index.create_collection("calls", split_channels=True)
        for n in range(6):
            stereo = np.stack([cut_excerpt(VOICE, 3 * n, 3), cut_excerpt(OTHER, 3 * n, 3)])
            calls.add(stereo, id=str(n), sample_rate=8000, recorded_at=add_to_noon(n))
            add_all(index, {str(n): cut_excerpt(MUSIC, 3 * n, 3)})
    assert len(list(tmp_path.glob("segments/*.segment"))) < 12
    with Index(tmp_path, collection="calls") as calls:
        (match,) = search_samples(calls, cut_excerpt(OTHER, 6, 3))
        assert (match.id, match.channel, match.start_time.second) == ("2", 2, 2)
        assert search_samples(calls, MUSIC) == []


def test_time_filter_distinguishes_repeated_dst_hour(index):
    first = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Paris"))
    index.add(VOICE, id="a", sample_rate=8000, recorded_at=first)
    matches = [
        search_samples(index, VOICE, filter=Filter(since=first.replace(fold=n))) for n in (0, 1)
    ]
    assert list(map(len, matches)) == [1, 0]
