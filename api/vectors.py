"""The caller's own vectors, checked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from earmark.api import limits
from earmark.api.errors import InvalidInputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

    Vectors = NDArray[np.floating[Any]]

_LARGEST = 1e30


def as_vectors(vectors: ArrayLike) -> Vectors:
    """Return finite floats of shape `(vectors, dimensions)`."""
    import numpy as np  # Here, so that the command line starts without it.

    try:
        array = np.asarray(vectors)
        array = np.ascontiguousarray(array, np.float32 if array.dtype == np.float32 else np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(
            f"vectors must be rows of numbers, of one length: {error}"
        ) from None
    if not len(array):
        return np.zeros((0, 1))
    if array.ndim != 2:
        raise InvalidInputError(f"vectors must have two axes, not the shape {array.shape}")
    check_size(array.size, array.shape[1])
    if not -_LARGEST < array.min() <= array.max() < _LARGEST:
        row = np.flatnonzero(~(np.abs(array) < _LARGEST).all(axis=1))[0]
        raise InvalidInputError(f"vector {row} holds NaN, infinity or a value over {_LARGEST}")
    return array


def check_size(values: int, dimensions: int) -> None:
    """Raise `InvalidInputError` if the count of values or of dimensions is over its limit."""
    if not 1 <= dimensions <= limits.MAX_DIMENSIONS:
        raise InvalidInputError(
            f"vectors need 1 to {limits.MAX_DIMENSIONS} dimensions, not {dimensions}"
        )
    if values > limits.MAX_VECTOR_VALUES:
        raise InvalidInputError(f"the vectors hold over {limits.MAX_VECTOR_VALUES} values")
