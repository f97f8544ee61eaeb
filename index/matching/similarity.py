"""The similarity of a query's embedding and a stored code, by counting bits.

A code is 256 bits, and its dot product with an embedding is a weighted sum of their signs. The
query's weights are quantised to a sign and four bits of magnitude, and held as bit planes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earmark.index.runtime.compiler import compile_loop, count_bits, inline_loop

WORD_COUNT = 4
_MAGNITUDE_BITS = 4

type Floats = NDArray[np.float32]
type Integers = NDArray[np.int64]
type Bytes = NDArray[np.uint8]
type Code = tuple[Any, Any, Any, Any]

NO_BITS: Any = (np.uint64(0),) * WORD_COUNT
ALL_BITS: Any = (~np.uint64(0),) * WORD_COUNT


class Queries(NamedTuple):
    """A batch of windows. The first two axes of each array are `(windows, positions)`."""

    planes: NDArray[np.uint64]  # (..., 5, WORD_COUNT): signs, then magnitudes from the top bit.
    factors: Floats  # (..., 2): the similarity of equal signs, and the cost of a unit mismatch.
    auxiliary_outputs: Floats  # (..., 3)
    position_counts: Integers  # (windows,)


def quantise_queries(
    bit_weights: Floats, auxiliary_outputs: Floats, position_counts: Integers
) -> Queries:
    """Quantise the first 256 values of `(windows, positions, values)` weights."""
    planes = np.empty((*bit_weights.shape[:2], 1 + _MAGNITUDE_BITS, WORD_COUNT), np.uint64)
    factors = np.empty((*bit_weights.shape[:2], 2), np.float32)
    _fill_planes(bit_weights, planes.view(np.uint8), factors)
    return Queries(planes, factors, auxiliary_outputs, position_counts)


@compile_loop
def _fill_planes(bit_weights: Floats, planes: Bytes, factors: Floats) -> None:
    levels = np.empty(64 * WORD_COUNT, np.uint8)
    words = levels.view(np.uint64)
    for window in range(len(planes)):
        for position in range(planes.shape[1]):
            weights, peak, total = bit_weights[window, position, : len(levels)], np.int32(1), 0
            # The bits of non-negative floats sort as integers do, whose maximum is vectorised.
            for magnitude in weights.view(np.int32):
                peak = max(peak, np.int32(magnitude & 0x7FFFFFFF))
            unit = np.int32(peak).view(np.float32) / np.float32(2**_MAGNITUDE_BITS - 0.6)
            inverse = np.float32(1 / max(float(unit), 1e-30))
            for bit in range(len(levels)):
                level = np.int32(abs(weights[bit]) * inverse + np.float32(0.5))
                levels[bit] = level | (weights[bit] > 0) << _MAGNITUDE_BITS
                total += int(level)
            factors[window, position, 0], factors[window, position, 1] = unit * total, 2 * unit
            for plane in range(1 + _MAGNITUDE_BITS):
                for byte in range(len(words)):
                    # The product gathers the low bits of eight bytes into its top byte.
                    spread = words[byte] >> np.uint64(_MAGNITUDE_BITS - plane)
                    gathered = (spread & np.uint64(0x0101010101010101)) * np.uint64(
                        0x0102040810204080
                    )
                    planes[window, position, plane, byte] = gathered >> np.uint64(56)


@inline_loop
def _load_word(stored: Bytes, row: int, first_byte: int) -> Any:
    word = np.uint64(0)
    for byte in range(8):
        word |= np.uint64(stored[np.uint64(row), first_byte + byte]) << np.uint64(8 * byte)
    return word


@inline_loop
def load_code(stored: Bytes, row: int) -> Code:
    """Read the code at the start of a row of bytes, which needn't be aligned."""
    return (
        _load_word(stored, row, 0),
        _load_word(stored, row, 8),
        _load_word(stored, row, 16),
        _load_word(stored, row, 24),
    )


@inline_loop
def count_mismatches(
    code: Code, planes: NDArray[np.uint64], window: int, position: int, plane_count: int
) -> int:
    """Sum the magnitudes, to `plane_count` bits, of the weights whose signs differ from `code`."""
    total, first, second = 0, np.uint64(window), np.uint64(position)
    for plane in range(1, plane_count + 1):
        total *= 2
        for word in range(WORD_COUNT):
            differing = code[word] ^ planes[first, second, 0, word]
            total += count_bits(differing & planes[first, second, plane, word])
    return total


@inline_loop
def compute_similarity(
    code: Code, planes: NDArray[np.uint64], factors: Floats, window: int, position: int
) -> Any:
    """Return the dot product of `code` and the embedding at one window's `position`."""
    mismatches = np.float32(count_mismatches(code, planes, window, position, _MAGNITUDE_BITS))
    first, second = np.uint64(window), np.uint64(position)
    return factors[first, second, 0] - factors[first, second, 1] * mismatches


@inline_loop
def load_large_weights(planes: NDArray[np.uint64], window: int, position: int) -> tuple[Code, Code]:
    """Return an embedding's signs, and the mask of its weights over a quarter of the largest."""
    signs, high, low = (
        planes[window, position, 0],
        planes[window, position, 1],
        planes[window, position, 2],
    )
    return (
        (signs[0], signs[1], signs[2], signs[3]),
        (high[0] | low[0], high[1] | low[1], high[2] | low[2], high[3] | low[3]),
    )


@inline_loop
def count_masked_differences(first: Code, second: Code, mask: Code) -> int:
    """Count the bits of `mask` in which two codes differ."""
    count = 0
    for word in range(WORD_COUNT):
        count += count_bits((first[word] ^ second[word]) & mask[word])
    return count


@inline_loop
def compare_codes(first: Code, second: Code) -> float:
    """Return the correlation of two codes' bits, from -1 to 1."""
    return 1 - count_masked_differences(first, second, ALL_BITS) / (32 * WORD_COUNT)
