"""Computes the query profile of a sounds-like search."""

from collections.abc import Sequence

from torch import Tensor

from earmark.api.errors import InvalidInputError
from earmark.index.features.columns import HISTOGRAM_COLUMN
from earmark.index.features.recording import Profile
from earmark.index.model.weights import Model
from earmark.index.sources.readers import Source


def compute_profile(sources: Sequence[Source], model: Model) -> dict[str, Tensor]:
    """Return one row of the histogram and Gaussian columns, accumulated over all `sources`.

    It runs on the host, where one clip is analysed faster than on a GPU.
    """
    model = model.to_host()
    profile = Profile(model.device)
    for source in sources:
        for codes, cepstra, _ in source.iter_frames(model):
            profile.add(codes, cepstra)
    columns = profile.compute_columns()
    if not columns[HISTOGRAM_COLUMN].any():
        raise InvalidInputError("the audio is silent, so nothing sounds like it")
    return columns
