"""Distinguishes a second occurrence from a self-similar match in repetitive music.

Both align with a query, and under degradation each alone resembles a copy. So a span is compared
with the best span of its track, which the query's degradation doesn't affect. An occurrence is the
same audio, or is itself degraded, and has a different context. A self-similar match is only nearly
the same, as is its context.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from torch import Tensor

from earmark.index.features.columns import (
    CEPSTRA_COLUMN,
    CODES_COLUMN,
    EMBEDDINGS_COLUMN,
)
from earmark.index.features.grid import STEP_FRAMES
from earmark.index.kernels.intervals import measure_covered_fraction
from earmark.index.kernels.layers import convolve
from earmark.index.matching.refinement import (
    CONTOUR_COSINE,
    FRAME_MEASURE_COUNT,
    PRESENT_FRACTION,
    Cepstra,
    compute_features,
    refine_path,
)
from earmark.index.matching.similarity import Bytes, Floats, compare_codes, load_code
from earmark.index.matching.spans import MAX_OCCURRENCE_LOGIT, Span
from earmark.index.model.weights import Model
from earmark.index.runtime.compiler import compile_loop
from earmark.index.runtime.device import to_tensor
from earmark.index.store.snapshot import Snapshot

# Rows that are compared on each side of a span, of which the nearest few are skipped.
_CONTEXT_ROWS = 14
_GUARD_ROWS = 2


def classify_repeats(
    snapshot: Snapshot, model: Model, windows: Sequence[list[Span]]
) -> list[list[Span]]:
    """Return each window's spans, with an `occurrence_logit` where a better span overlaps one."""
    if not (pairs := [pair for spans in windows for pair in find_pairs(spans)]):
        return [*windows]
    measures = np.stack([measure_pair(snapshot, *pair) for pair in pairs])
    logits = compute_occurrence_logits(to_tensor(measures, model.device), model.tensors)
    classified = {
        id(span): span._replace(occurrence_logit=min(logit, MAX_OCCURRENCE_LOGIT))
        for (_, span), logit in zip(pairs, logits.tolist(), strict=True)
    }
    return [[classified.get(id(span), span) for span in spans] for spans in windows]


def find_pairs(spans: Sequence[Span]) -> Iterator[tuple[Span, Span]]:
    """Yield (best, other) spans of one track that match the same part of the query."""
    best_spans = defaultdict[int, list[Span]](list)
    for span in sorted(spans, key=lambda span: -span.rank):
        for best in best_spans[span.track_index]:
            if measure_covered_fraction(span.query_interval, best.query_interval) > 0.5:
                yield best, span
                break
        else:
            best_spans[span.track_index].append(span)


def measure_pair(snapshot: Snapshot, best: Span, span: Span) -> Floats:
    """Return `(measures,)`: each span against the query, then the two, inside and in context."""
    view, slot = snapshot.locate_track(span.track_index)
    embedding_rows, codes, cepstra = view.segment.get_track_columns(
        slot, (EMBEDDINGS_COLUMN, CODES_COLUMN, CEPSTRA_COLUMN)
    ).values()
    middle_step = (span.query_start_step + span.query_end_step) / 2
    shift_rows = best.map_query_step(middle_step) - span.map_query_step(middle_step)
    inside, before, after = _compare_rows(
        embedding_rows, codes, cepstra, round(span.start_step), round(span.end_step), shift_rows
    )
    lengths = np.log1p([span.length_steps, best.length_steps])
    context = np.minimum(before, after), np.maximum(before, after)
    differences = span.mean_measures - best.mean_measures
    phase = [abs(shift_rows - round(shift_rows))]
    return np.concatenate(
        [span.mean_measures, differences, lengths, phase, inside, *context], dtype=np.float32
    )


def compute_occurrence_logits(measures: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """Return `(pairs,)` log-odds for `(pairs, measures)`."""
    hidden = convolve(measures, weights, "repeats.input").relu()
    hidden = convolve(hidden, weights, "repeats.hidden").relu()
    return convolve(hidden, weights, "repeats.output")[..., 0]


@compile_loop
def _compare_rows(
    embedding_rows: Bytes,
    codes: Bytes,
    cepstra: Cepstra,
    first_row: int,
    end_row: int,
    shift_rows: float,
) -> Floats:
    """Compare a track's rows with those `shift_rows` later.

    Returns `(3, measures)`: the means from `first_row` to `end_row`, before them, and after them.
    """
    shift, sums = round(shift_rows), np.zeros((3, FRAME_MEASURE_COUNT + 2), np.float32)
    base_row = max(0, -shift, first_row - _CONTEXT_ROWS)
    row_count = (
        min(len(embedding_rows), len(embedding_rows) - shift, end_row + _CONTEXT_ROWS) - base_row
    )
    if row_count <= 0:
        return sums
    first_frame, frame_count = (base_row + shift) * STEP_FRAMES, row_count * STEP_FRAMES
    measures = np.zeros((row_count, FRAME_MEASURE_COUNT), np.float32)
    positions, weights = np.empty(row_count, np.int64), np.empty(row_count, np.float32)
    for row in range(row_count):
        positions[row] = 2 * row + round(2 * (shift_rows - shift))
        weights[row] = 1 if first_row <= base_row + row < end_row else 0.05
    other_features = compute_features(cepstra, first_frame, frame_count)
    other_codes = codes[first_frame : first_frame + frame_count]
    refine_path(
        codes,
        cepstra,
        other_codes,
        other_features,
        base_row,
        positions,
        weights,
        np.empty(row_count),
        measures,
    )
    for row in range(base_row, base_row + row_count):
        if first_row <= row < end_row or not first_row - _GUARD_ROWS <= row < end_row + _GUARD_ROWS:
            part = 1 if row < first_row else 2 if row >= end_row else 0
            for column in range(FRAME_MEASURE_COUNT):
                sums[part, column] += measures[row - base_row, column]
            sums[part, -2] += compare_codes(
                load_code(embedding_rows, row), load_code(embedding_rows, row + shift)
            )
            sums[part, -1] += measures[row - base_row, CONTOUR_COSINE] > 0.8
    for part in range(3):
        total = max(1, sums[part, PRESENT_FRACTION])
        for column in range(sums.shape[1]):
            sums[part, column] /= total
    return sums
