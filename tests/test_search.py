"""The default method: every copy, each once, at its offset, and nothing else."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import soxr

from benchmarks.harness import wait_until
from earmark.index import Index
from earmark.index.matching import lists, pipeline, retrieval, searcher, widening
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
from training import codecs, effects

TIME = np.arange(4 * 8000) / 8000
STATIONARY_SOUNDS = {
    "silence": 0 * TIME,
    "white": np.random.default_rng(0).normal(0, 0.1, len(TIME)),
    "rumble": np.convolve(
        np.random.default_rng(0).normal(0, 0.05, len(TIME)), 0.95 ** np.arange(99)
    ),
    "hum": sum(np.sin(2 * np.pi * 50 * n * TIME) / n for n in range(1, 9)) / 9,
    "tone": 0.5 * np.sin(2 * np.pi * 1000 * TIME),
    "dial tone": 0.2 * (np.sin(2 * np.pi * 350 * TIME) + np.sin(2 * np.pi * 440 * TIME)),
}
EFFECTS = {
    "siren": np.sin(2 * np.pi * np.cumsum(np.where(TIME % 1.3 < 0.65, 700, 930)) / 8000),
    "sweep": np.sin(2 * np.pi * np.cumsum(1200 + 500 * np.sin(3 * TIME)) / 8000),
    "chime": np.sin(2 * np.pi * np.choose(TIME.astype(int), [880, 660, 740, 440]) * TIME)
    * np.exp(-3 * (TIME % 1)),
    "knocks": np.convolve(
        np.random.default_rng(1).random(len(TIME)) < 1e-3,
        np.sin(1500 * TIME[:600]) * np.exp(-60 * TIME[:600]),
        "same",
    ),
}
DEGRADATIONS = {
    "clean": lambda x: x,
    "noise": lambda x: sounds.add_noise(x, 5),
    "talker": lambda x: effects.mix_at_snr(
        x, sounds.synthesise_voice(60, len(x) / 8000, pitch=170), 8
    ),
    "room": lambda x: effects.reverberate(np.random.default_rng(2), x),
    "gsm": lambda x: codecs.round_trip_codec(x, codecs.CODECS[0]),
}
# The minimum confidence and histogram similarity, and the range of the K-L distance.
SCORE_BOUNDS = {
    "clean": (0.999, 0.75, 0, 0.5),
    "noise": (0.8, 0.6, 5, 20),
    "talker": (0.95, 0.6, 3, 25),
    "room": (0.95, 0.6, 1.5, 9),
    "gsm": (0.95, 0.75, 1, 9),
}


def get_span_seconds(match):
    return (
        match.start_seconds,
        match.end_seconds,
        match.query_start_seconds,
        match.query_end_seconds,
    )


@pytest.mark.parametrize("id", ["low/2", "high/1", "music/3"])
@pytest.mark.parametrize("degradation", DEGRADATIONS)
def test_search_locates_degraded_clip_once(filled, id, degradation):
    (match,) = search_samples(
        filled, DEGRADATIONS[degradation](cut_excerpt(build_library()[id], 9.321, 2))
    )
    assert (match.id, get_offset_seconds(match)) == (id, pytest.approx(9.321, abs=0.025))
    assert get_span_seconds(match) == pytest.approx((9.321, 11.321, 0, 2), abs=0.01)
    min_confidence, min_similarity, min_distance, max_distance = SCORE_BOUNDS[degradation]
    assert min_confidence <= match.confidence <= 1
    assert min_similarity <= match.histogram_similarity < 1
    assert min_distance < match.kl_distance < max_distance


@pytest.mark.parametrize("seconds", [0.28, 0.5, 1])
def test_search_locates_short_clip(filled, seconds):
    best = search_samples(
        filled, cut_excerpt(build_library()["high/0"], 3.072, seconds), min_confidence=0.05
    )[0]
    assert (best.id, get_offset_seconds(best)) == ("high/0", pytest.approx(3.072, abs=0.02))


@pytest.mark.parametrize("speed", [0.91, 1.03, 1.09])
@pytest.mark.parametrize("keep_pitch", [False, True])
def test_search_follows_speed_change(filled, speed, keep_pitch):
    clip = cut_excerpt(build_library()["low/3"], 4, 5)
    clip = (
        effects.change_tempo(clip, [speed])
        if keep_pitch
        else soxr.resample(clip, 8000 * speed, 8000)
    )
    (match,) = search_samples(filled, clip)
    assert get_span_seconds(match) == pytest.approx((4, 9, 0, 5 / speed), abs=0.15)


@pytest.mark.parametrize("id", ["low/1", "music/2"])
@pytest.mark.parametrize("slip_seconds", [0.025, -0.025, 0.09, -0.2, 0.2])
def test_search_follows_time_slips(filled, id, slip_seconds):
    samples = build_library()[id]
    clip = concatenate_audio(
        cut_excerpt(samples, 3, 3.3),
        cut_excerpt(samples, 6.3 + slip_seconds, 3.5),
        cut_excerpt(samples, 9.8 + 2 * slip_seconds, 3.2),
    )
    (match,) = search_samples(filled, clip)
    assert match.id == id
    assert get_span_seconds(match) == pytest.approx((3, 13 + 2 * slip_seconds, 0, 10), abs=0.05)


@pytest.mark.parametrize("id", ["music/0", "music/3"])
def test_search_finds_music_far_under_noise(filled, id):
    best = search_samples(filled, sounds.add_noise(cut_excerpt(build_library()[id], 6, 5), -10))[0]
    assert (best.id, get_offset_seconds(best)) == (id, pytest.approx(6, abs=0.15))


@pytest.mark.parametrize("name", EFFECTS)
def test_search_finds_every_exact_copy_of_a_sound_effect(client, name):
    effect, speech = 0.1 * EFFECTS[name] / EFFECTS[name].std(), build_library()["low/0"]
    add_all(
        client,
        {
            str(n): concatenate_audio(speech[: 16000 + 171 * n], effect, speech[-16000:])
            for n in range(6)
        },
    )
    matches = search_samples(client, effect)
    assert {match.id: get_offset_seconds(match) for match in matches[:6]} == pytest.approx(
        {str(n): 2 + 171 * n / 8000 for n in range(6)}, abs=0.03
    )


def test_search_rejects_other_audio_of_same_voices(filled):
    clips = [
        sounds.synthesise_voice(n, 1 + n % 5, pitch=(105, 230)[n % 2]) for n in range(100, 130)
    ]
    clips += [sounds.synthesise_music(n, 2 + n % 4) for n in range(100, 110)]
    assert [r.matches for r in filled.search_batch(clips, sample_rate=8000)] == [[]] * len(clips)


@pytest.mark.parametrize("name", STATIONARY_SOUNDS)
def test_search_rejects_indexed_stationary_sound(index, name):
    sound = STATIONARY_SOUNDS[name]
    add_all(
        index,
        {
            "alone": sound,
            "inside": concatenate_audio(
                build_library()["low/0"], sound, build_library()["music/0"]
            ),
        },
    )
    assert search_samples(index, sound) == search_samples(index, cut_excerpt(sound, 1, 2)) == []


@pytest.mark.parametrize("noise_level", [0, 1e-3])
def test_search_finds_short_sound_in_long_silence(index, noise_level):
    rng, recordings = np.random.default_rng(0), {}
    for name, samples in build_library().items():
        sound = cut_excerpt(samples, 3, 0.5) * np.linspace(1, 0, 4000)
        padded = np.pad(sound, (32_000 + rng.integers(1000), 40_000))
        recordings[name] = padded + rng.normal(0, noise_level, len(padded))
    add_all(index, recordings)
    for name, samples in recordings.items():
        match, *_ = search_samples(index, cut_excerpt(samples, 2.5, 5))
        assert (match.id, get_offset_seconds(match)) == (name, pytest.approx(2.5, abs=0.03))


@pytest.mark.parametrize("speed", [0.92, 0.975, 1.025, 1.05])
def test_search_finds_short_clip_of_music_at_another_pitch(filled, speed):
    clip = effects.change_speed(cut_excerpt(build_library()["music/0"], 6, 2), speed)
    match, *_ = search_samples(filled, clip)
    assert (match.id, match.start_seconds) == ("music/0", pytest.approx(6, abs=0.2))


def test_search_finds_consecutive_occurrences_under_each_id(index):
    jingle = sounds.synthesise_music(40, 3)
    show = concatenate_audio(
        build_library()["low/0"][:37000], jingle, jingle, jingle, build_library()["high/0"]
    )
    add_all(index, {"a": show, "b": show})
    results = sorted((m.id, m.start_seconds, m.end_seconds) for m in search_samples(index, jingle))
    assert [id for id, *_ in results] == list("aaabbb")
    expected = [[4.625 + 3 * n, 7.625 + 3 * n] for n in range(3)] * 2
    np.testing.assert_allclose([times for _, *times in results], expected, atol=0.15)


def test_search_finds_500_copies_and_reports_truncation(index):
    clip, other = cut_excerpt(build_library()["high/1"], 2, 2), build_library()["music/1"]
    add_bulk(
        index,
        {
            str(n): concatenate_audio(other[: 4000 + 7 * n], sounds.add_noise(clip, 25, n))
            for n in range(500)
        },
    )
    complete = index.search(clip, sample_rate=8000, top_k=500)
    assert len({match.id for match in complete.matches}) == 500 and not complete.truncated
    default = index.search(clip, sample_rate=8000)
    assert len(default.matches) == 10 and default.truncated


@pytest.mark.skipif(searcher.CORE_COUNT < 2, reason="one core has no second thread")
def test_search_batch_uses_two_threads_and_raises_error_of_either(tmp_path, monkeypatch):
    monkeypatch.setitem(searcher._BATCH_WINDOWS, "cpu", 2)
    clips, search_windows = (
        [cut_excerpt(samples, 2, 2) for samples in build_library().values()],
        pipeline.search_windows,
    )
    thread_ids, failing_thread_id = {}, None

    def search_or_fail(*arguments):
        thread_ids[thread_id := threading.get_ident()] = True
        wait_until(lambda: len(thread_ids) == 2)
        if thread_id == failing_thread_id:
            raise ZeroDivisionError
        return search_windows(*arguments)

    monkeypatch.setattr(pipeline, "search_windows", search_or_fail)
    with Index(tmp_path, device="cpu") as index:
        add_all(index, build_library())
        results = index.search_batch(clips, sample_rate=8000)
        assert [result.matches[0].id for result in results] == [*build_library()]
        for failing_thread_id in [*thread_ids]:  # noqa: B007
            thread_ids.clear()
            with pytest.raises(ZeroDivisionError):
                index.search_batch(clips, sample_rate=8000)


def test_confidence_is_independent_of_other_recordings(index):
    clip = sounds.add_noise(cut_excerpt(build_library()["low/1"], 5, 1.5), 3)
    add_all(index, {"first": build_library()["low/1"]})
    (alone,) = search_samples(index, clip)
    add_bulk(index, build_library())
    assert [match.confidence for match in search_samples(index, clip)] == pytest.approx(
        [alone.confidence] * 2, abs=1e-3
    )


def test_search_batch_equals_single_searches(filled):
    clips = [
        sounds.add_noise(cut_excerpt(x, 1, 1 + n), 8)
        for n, x in enumerate(build_library().values())
    ]
    for clip, result in zip(clips, filled.search_batch(clips, sample_rate=8000), strict=True):
        (together,), (alone,) = result.matches, search_samples(filled, clip)
        assert get_span_seconds(together) == pytest.approx(get_span_seconds(alone), abs=0.01)
        assert together.confidence == pytest.approx(alone.confidence, abs=0.01)


def test_search_reports_both_spans_of_partial_overlap(filled):
    clip = concatenate_audio(
        sounds.synthesise_music(41, 2.5),
        cut_excerpt(build_library()["low/0"], 11, 3),
        sounds.synthesise_voice(41, 4, pitch=180),
    )
    (match,) = search_samples(filled, clip)
    assert get_span_seconds(match) == pytest.approx((11, 14, 2.5, 5.5), abs=0.3)


def test_search_ranks_versions_that_differ_in_three_seconds(index):
    advert = build_library()["high/2"]
    ending = concatenate_audio(advert[: 17 * 8000], sounds.synthesise_voice(42, 3, pitch=230))
    middle = concatenate_audio(
        advert[: 6 * 8000], sounds.synthesise_voice(43, 3, pitch=230), advert[9 * 8000 :]
    )
    add_all(index, {"ending": ending, "same": advert, "middle": middle})
    results = search_samples(index, sounds.add_noise(advert, 20))
    assert [match.id for match in results] == ["same", "ending", "middle", "middle"]
    np.testing.assert_allclose(
        [get_span_seconds(m)[:2] for m in results], [(0, 20), (0, 17), (9, 20), (0, 6)], atol=0.3
    )


def test_search_lists_each_occurrence_in_long_query(filled):
    ids = ["music/1", "low/2", "low/2", "high/3"]
    parts = [
        sounds.synthesise_voice(44, 13),
        *(build_library()[id] for id in ids[:3]),
        sounds.synthesise_music(44, 30),
        build_library()[ids[3]],
    ]
    results = sorted(
        search_samples(filled, sounds.add_noise(concatenate_audio(*parts), 15)),
        key=lambda m: m.query_start_seconds,
    )
    assert [match.id for match in results] == ids
    np.testing.assert_allclose(
        [get_span_seconds(m) for m in results],
        [(0, 20, t, t + 20) for t in (13, 33, 53, 103)],
        atol=0.3,
    )


def test_search_matches_recording_with_loops_and_pauses_once(index):
    bar = sounds.synthesise_music(45, 3)
    recording = concatenate_audio(
        *[bar] * 6,
        np.zeros(30 * 8000),
        build_library()["low/0"],
        *[STATIONARY_SOUNDS["tone"]] * 4,
        bar,
        bar,
    )
    add_all(index, {"a": recording})
    (match,) = search_samples(index, recording)
    assert get_span_seconds(match) == pytest.approx((0, len(recording) / 8000) * 2, abs=0.1)


def test_search_offset_is_exact_in_long_recording(index):
    add_all(index, {"a": concatenate_audio(np.zeros(1800 * 8000), build_library()["low/0"])})
    (match,) = search_samples(index, cut_excerpt(build_library()["low/0"], 5.004, 2))
    assert get_offset_seconds(match) == pytest.approx(1805.004, abs=0.005)


def test_inverted_lists_equal_exact_scan_and_survive_corrupt_cache(tmp_path, monkeypatch):
    clips = [sounds.add_noise(cut_excerpt(x, 3, 2), 10) for x in build_library().values()]
    select_lists, assign_rows = (
        mock.Mock(wraps=retrieval._select_lists),
        mock.Mock(wraps=lists._assign_rows),
    )
    monkeypatch.setattr(retrieval, "_select_lists", select_lists)
    monkeypatch.setattr(lists, "_assign_rows", assign_rows)
    monkeypatch.setattr(lists, "MIN_SAVED_ROWS", 0)

    def search_clips(*, max_exact_rows):
        monkeypatch.setattr(retrieval, "MAX_EXACT_ROWS", max_exact_rows)
        select_lists.reset_mock()
        assign_rows.reset_mock()
        with Index(tmp_path, device="cpu") as index:
            results = index.search_batch(clips, sample_rate=8000)
        assert select_lists.called == (max_exact_rows == 0)
        matches = [match for result in results for match in result.matches]
        assert [match.id for match in matches] == [*build_library()][1:] and not results[0].matches
        return np.array([(*get_span_seconds(match), match.confidence) for match in matches])

    with Index(tmp_path, device="cpu") as index:
        add_bulk(index, build_library())
    with Index(tmp_path, device="cpu") as index:
        index.delete("low/0")
    expected = search_clips(max_exact_rows=10**9)
    np.testing.assert_allclose(expected[:, 0] - expected[:, 2], 3, atol=0.02)
    np.testing.assert_allclose(search_clips(max_exact_rows=0), expected, atol=0.01)
    assert not assign_rows.called
    for path in tmp_path.glob("segments/*.assignments"):
        path.write_bytes(path.read_bytes()[:-99] + bytes(99))
    np.testing.assert_allclose(search_clips(max_exact_rows=0), expected, atol=0.01)
    assert assign_rows.called


def add_click_tracks(archive, *, count, click_count):
    """Add recordings with a click track after some speech. Return 5 s of the clicks."""
    click = 0.5 * np.sin(2 * np.pi * 1000 * TIME[:4800]) * np.exp(-150 * TIME[:4800])
    speech, clicks = build_library()["low/0"], np.tile(click, click_count)
    add_bulk(
        archive,
        {str(n): concatenate_audio(speech[: 8000 + 171 * n], clicks) for n in range(count)},
    )
    return cut_excerpt(clicks, 0, 5).astype(np.float32)


def test_search_finds_every_recording_with_click_track(client, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_STORED_PATHS", 100)
    clip = add_click_tracks(client, count=20, click_count=30)
    result = client.search(clip, sample_rate=8000, top_k=200)
    assert {match.id for match in result.matches} == {*map(str, range(20))}
    assert not result.truncated


def test_search_is_truncated_when_one_loop_takes_every_candidate(client):
    clip = add_click_tracks(client, count=1, click_count=500)
    assert client.search(clip, sample_rate=8000, top_k=90).truncated


def test_concurrent_wide_searches_share_two_threads(index, monkeypatch):
    clip, thread_ids = add_click_tracks(index, count=6, click_count=20), set()
    search_windows = pipeline.search_windows

    def record_thread(snapshot, candidate_limit, *arguments):
        if candidate_limit >= widening.MAX_BATCHED_LIMIT:
            thread_ids.add(threading.get_ident())
        return search_windows(snapshot, candidate_limit, *arguments)

    monkeypatch.setattr(pipeline, "search_windows", record_thread)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: search_samples(index, clip, top_k=90), range(4))
        assert [len({match.id for match in matches}) for matches in results] == [6] * 4
    assert 1 <= len(thread_ids) <= 2
