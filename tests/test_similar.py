import numpy as np
import pytest

from earmark.api import InvalidInputError
from examples import sounds
from tests.conftest import build_library


def test_similar_ranks_same_voice_first(filled):
    neighbours = filled.similar(
        sounds.synthesise_voice(70, 8, pitch=230), sample_rate=8000, top_k=6
    ).neighbours
    assert sorted(neighbour.id for neighbour in neighbours[:4]) == [f"high/{n}" for n in range(4)]
    similarities = [neighbour.similarity for neighbour in neighbours]
    assert len(neighbours) == 6 and similarities == sorted(similarities, reverse=True)


def test_similar_by_id_ranks_as_by_audio_and_excludes_query(filled):
    by_audio = filled.similar(build_library()["music/0"], sample_rate=8000, top_k=4).neighbours
    assert by_audio[0].id == "music/0" and by_audio[0].similarity == pytest.approx(1, abs=1e-3)
    assert [neighbour.id for neighbour in filled.similar(id="music/0", top_k=3).neighbours] == [
        neighbour.id for neighbour in by_audio[1:]
    ]


def test_similar_rejects_missing_or_silent_query(filled):
    with pytest.raises(InvalidInputError, match="either"):
        filled.similar()
    with pytest.raises(InvalidInputError, match="silent"):
        filled.similar(np.zeros(8000), sample_rate=8000)


def test_similar_returns_no_neighbours_for_empty_index(archive):
    assert archive.similar(build_library()["low/0"], sample_rate=8000).neighbours == []
