import numpy as np
import pytest

from earmark.api import InvalidInputError, limits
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


def search_two_stage(archive, samples, **options):
    return search_samples(archive, samples, method="two-stage", **options)


@pytest.mark.parametrize("id", ["low/0", "high/3", "music/2"])
@pytest.mark.parametrize("snr_db", [90, 22])
def test_two_stage_locates_clip(filled, id, snr_db):
    (match,) = search_two_stage(
        filled, sounds.add_noise(cut_excerpt(build_library()[id], 7.123, 4), snr_db)
    )
    assert match.id == id
    assert (match.start_seconds, match.end_seconds) == pytest.approx((7.123, 11.123), abs=0.02)
    assert (match.query_start_seconds, match.query_end_seconds) == pytest.approx((0, 4))
    assert match.histogram_similarity > 0.6 and match.kl_distance < 2 and match.confidence > 0.5


@pytest.mark.parametrize(
    "clip",
    [
        sounds.synthesise_voice(50, 4, pitch=105),
        sounds.synthesise_music(50, 4),
        np.zeros(16000),
        np.ones(1),
    ],
    ids=range(4),
)
def test_two_stage_returns_no_match_for_absent_clip(filled, clip):
    assert search_two_stage(filled, clip) == []


def test_two_stage_times_include_removed_silence(index):
    speech = build_library()["low/0"]
    add_all(
        index,
        {"a": np.concatenate([speech[:40000], np.zeros(240_000, np.float32), speech[40000:]])},
    )
    assert get_offset_seconds(
        search_two_stage(index, cut_excerpt(speech, 10, 3))[0]
    ) == pytest.approx(40, abs=0.02)


def test_two_stage_ranks_by_kl_distance_and_skips_short_recordings(index):
    speech = build_library()["high/0"]
    add_all(
        index,
        {
            "noisy": sounds.add_noise(speech, 18),
            "short": cut_excerpt(speech, 5, 2),
            "clean": speech,
        },
    )
    result = index.search(cut_excerpt(speech, 4.096, 4), sample_rate=8000, method="two-stage")
    assert [match.id for match in result.matches] == ["clean", "noisy"]
    assert result.matches[0].kl_distance < result.matches[1].kl_distance and not result.truncated
    assert index.search(
        cut_excerpt(speech, 4.096, 4), sample_rate=8000, method="two-stage", top_k=1
    ).truncated


def test_two_stage_finds_copy_despite_decoy_recordings(index):
    """Reversed audio has the clip's histogram and covariance, so it outranks a noisy copy."""
    speech = build_library()["low/0"]
    clip = cut_excerpt(speech, 4.096, 4)
    decoys = {f"decoy/{n}": cut_excerpt(speech, 3.072, 6.144)[::-1].copy() for n in range(100)}
    add_bulk(index, {**decoys, "copy": sounds.add_noise(speech, 22)})
    (match,) = search_two_stage(index, clip)
    assert (match.id, get_offset_seconds(match)) == ("copy", pytest.approx(4.096, abs=0.02))


@pytest.mark.parametrize("id", ["low/0", "music/2"])
def test_two_stage_finds_copy_despite_decoys_in_same_recording(index, id):
    clip = cut_excerpt(build_library()[id], 4.096, 4.096)
    decoys = np.tile(clip[::-1], 40)
    add_all(index, {"both": concatenate_audio(decoys, sounds.add_noise(clip, 22), decoys)})
    (match,) = search_two_stage(index, clip)
    assert get_offset_seconds(match) == pytest.approx(40 * 4.096, abs=0.02)


def test_two_stage_finds_every_copy_among_decoys(index):
    speech = cut_excerpt(build_library()["high/0"], 0, 8)
    copies = {f"copy/{n}": sounds.add_noise(speech, 22 + n) for n in range(12)}
    add_bulk(index, copies | {f"decoy/{n}": speech[::-1].copy() for n in range(30)})
    assert {
        match.id for match in search_two_stage(index, cut_excerpt(speech, 2, 4), top_k=50)
    } == set(copies)


@pytest.mark.parametrize("start_seconds", [2, 4.2], ids=["inside", "at the start"])
def test_two_stage_finds_copy_with_noise_in_long_pause(index, start_seconds):
    speech = build_library()["low/1"]
    recording = concatenate_audio(
        cut_excerpt(speech, 0, 4), np.zeros(24_000), cut_excerpt(speech, 4, 8)
    )
    add_all(index, {"paused": recording, "other": build_library()["low/2"]})
    (match,) = search_two_stage(
        index, sounds.add_noise(cut_excerpt(recording, start_seconds, 6), 25)
    )
    assert (match.id, get_offset_seconds(match)) == (
        "paused",
        pytest.approx(start_seconds, abs=0.02),
    )


def test_two_stage_rejects_clip_whose_last_quarter_differs(filled):
    shared = cut_excerpt(build_library()["low/0"], 4.096, 4.5)
    assert (
        search_two_stage(
            filled, concatenate_audio(shared, sounds.synthesise_voice(50, 1.5, pitch=105))
        )
        == []
    )
    assert [match.id for match in search_two_stage(filled, shared)] == ["low/0"]


def test_two_stage_rejects_clip_over_length_limit(filled):
    with pytest.raises(InvalidInputError, match="480 s"):
        search_two_stage(filled, np.zeros((limits.MAX_TWO_STAGE_SECONDS + 1) * 8000, np.int16))


def test_two_stage_returns_no_match_for_silent_collection(index):
    add_all(index, {"silent": np.zeros(40_000, np.float32)})
    assert search_two_stage(index, cut_excerpt(build_library()["low/0"], 2, 4)) == []
