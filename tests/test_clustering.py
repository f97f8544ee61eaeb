"""Clustering recordings and their segments."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soxr

from earmark.api import InvalidInputError, NewRecording, NotFoundError, Segment
from earmark.index import Index
from earmark.v1 import parts
from examples import sounds
from tests.conftest import add_all, build_library

FEATURES = ["broadcast", "timbre", "wavelet"]
HIGH, LOW, MUSIC = CLASS_IDS = [
    [f"{name}/{n}" for n in range(4)] for name in ("high", "low", "music")
]


def get_members(result):
    return sorted(cluster.members for cluster in result.clusters)


def get_members_by_name(result):
    return {cluster.name: cluster.members for cluster in result.clusters}


def add_street_noise(samples, seed):
    crowd = sum(
        sounds.synthesise_voice(seed * 9 + n, len(samples) / 8000, pitch=100 + 30 * n)
        for n in range(4)
    )
    return sounds.add_noise(samples + crowd * 0.2, 10, seed)


@pytest.mark.parametrize("features", FEATURES)
def test_cluster_separates_audio_classes(filled, features):
    result = filled.cluster(features=features)
    assert get_members(result) == CLASS_IDS
    for cluster in result.clusters:
        assert (cluster.size, cluster.duration_seconds) == (4, 80)
        assert cluster.segments == [Segment(id, 0, 20) for id in cluster.members]
        assert cluster.typical in cluster.segments and bool(cluster.name) == (
            features == "broadcast"
        )
    assert filled.cluster(features=features, bandwidth=result.bandwidth) == result


def test_broadcast_names_classes_at_any_level_and_rate(index):
    field = {
        f"field/{n}": add_street_noise(build_library()[id], 20 + n)
        for n, id in enumerate(HIGH[:2] + LOW[:2])
    }
    for n, (id, samples) in enumerate({**build_library(), **field}.items()):
        rate, gain = (8000, 44100)[n % 2], (1, 1, 0.01)[n % 3]
        index.add(soxr.resample(samples, 8000, rate) * gain, id=id, sample_rate=rate)
    expected = {
        "male speech": LOW,
        "female speech": HIGH,
        "field speech": list(field),
        "music": MUSIC,
    }
    assert get_members_by_name(index.cluster()) == expected


def test_cluster_count_matches_selected_classes(filled):
    assert get_members_by_name(filled.cluster(ids=MUSIC)) == {"music": MUSIC}
    assert get_members(filled.cluster(ids=LOW, features="timbre")) == [LOW]
    assert get_members(filled.cluster(ids=[*LOW, *MUSIC, *LOW])) == [LOW, MUSIC]
    assert filled.cluster(ids=[]).clusters == []
    with pytest.raises(NotFoundError, match="nobody"):
        filled.cluster(ids=["nobody"])


def test_detail_and_bandwidth_scale_clusters(filled):
    coarse = filled.cluster(detail=0.1)
    assert get_members(coarse) == [sorted(build_library())]
    assert coarse.bandwidth == pytest.approx(10 * filled.cluster().bandwidth)
    assert " and " in coarse.clusters[0].name
    (pooled,) = filled.cluster(features="wavelet", detail=100).clusters
    assert pooled.singletons and pooled.size == 12
    for bad in 0, -1, float("nan"), float("inf"):
        with pytest.raises(InvalidInputError, match="bandwidth"):
            filled.cluster(bandwidth=bad)


@pytest.mark.parametrize("features", FEATURES)
def test_cluster_is_independent_of_add_order(filled, tmp_path, features):
    with Index(tmp_path) as index:
        index.add_many(
            NewRecording.of(x, id=id, sample_rate=8000)
            for id, x in reversed(build_library().items())
        )
        assert (
            index.cluster(features=features).clusters == filled.cluster(features=features).clusters
        )


@pytest.mark.parametrize("features", FEATURES)
def test_cluster_handles_empty_silent_and_identical_recordings(archive, features):
    def get_clusters():
        return [(c.members, c.singletons) for c in archive.cluster(features=features).clusters]

    assert get_clusters() == []
    add_all(archive, {"a silence": np.zeros(8000)})
    assert get_clusters() == [(["a silence"], True)]
    add_all(archive, {"b": build_library()["low/0"]})
    assert get_clusters() == [(["a silence", "b"], True)]
    add_all(archive, dict.fromkeys("cd", build_library()["low/0"]))
    assert get_clusters() == [(["b", "c", "d"], False), (["a silence"], True)]


@pytest.mark.parametrize("features", FEATURES)
def test_cluster_segments_split_at_class_changes(archive, features):
    order = ["low/0", "music/0", "high/0", "low/1", "high/1", "music/1"]
    add_all(
        archive,
        {"show": np.concatenate([*(build_library()[id] for id in order), np.zeros(160_000)])},
    )
    result = archive.cluster(features=features, segments=True, points=True)
    spans = sorted([[s.start_seconds, s.end_seconds] for s in c.segments] for c in result.clusters)
    assert [len(cluster.points) for cluster in result.clusters] == [2, 2, 2, 1]
    starts = [[0, 60], [20, 100], [40, 80], [120]]
    for actual, expected in zip(spans, starts, strict=True):
        np.testing.assert_allclose(actual, [[start, start + 20] for start in expected], atol=1.6)


def test_cluster_result_is_complete_across_stream_messages(client, index, monkeypatch):
    monkeypatch.setattr(parts, "_PART_MEMBERS", 3)
    add_all(index, build_library())
    fractions = []
    assert client.cluster(points=True, progress=fractions.append) == index.cluster(points=True)
    assert fractions == sorted(fractions) and fractions[-1] == 1


def test_broadcast_names_sound_effects_as_other_sound(index):
    seconds = np.arange(6 * sounds.RATE) / sounds.RATE

    def oscillate(hertz):
        return 0.1 * np.sin(2 * np.pi * hertz.cumsum() / sounds.RATE)

    effects = {
        "bird": oscillate(2200 + 9000 * (seconds % 0.23)) * (seconds % 0.23 < 0.12),
        "motor": np.tanh(30 * oscillate(40 + 12 * seconds)) / 10,
        "siren": oscillate(800 + 250 * np.sin(4 * seconds)),
    }
    add_all(index, effects | {id: build_library()[id] for id in MUSIC[:2]})
    assert get_members_by_name(index.cluster()) == {"other sound": [*effects], "music": MUSIC[:2]}


def test_model_trained_without_other_sound_keeps_its_classes(tmp_path):
    shutil.copytree(Path(__file__).with_name("format_2") / "index", tmp_path / "index")
    with Index(tmp_path / "index") as index:
        add_all(index, {id: build_library()[id] for id in LOW[:2] + MUSIC[:2]})
        result = index.cluster(ids=LOW[:2] + MUSIC[:2])
    assert get_members_by_name(result) == {"male speech": LOW[:2], "music": MUSIC[:2]}


def test_timbre_separates_voices_beside_varied_music_and_tones(index):
    rng, recordings = np.random.default_rng(0), {id: build_library()[id] for id in HIGH + LOW}
    for n, id in enumerate(MUSIC):
        music = soxr.resample(build_library()[id], 8000, 8000 * 1.5 ** (n - 2))[:80_000]
        recordings[id] = np.convolve(music, rng.normal(0, 0.3, 12))
    recordings[LOW[0]] = np.r_[recordings[LOW[0]], recordings[MUSIC[0]][:64_000]]
    add_all(index, recordings)
    assert get_members(index.cluster(features="timbre"))[:2] == [HIGH, LOW]
