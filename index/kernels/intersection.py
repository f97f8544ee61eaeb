"""Sliding histogram intersection with lossless pruning (retrieval paper, eq. 1 and 3).

Eq. 3 skips the windows that a bound rules out, one after another. Here the same is done in
batches, coarse to fine: the histogram of any span bounds every window inside it. Each stage is a
method of `QueryBatch` with static shapes. The host waits only between stages, to compact the
survivors.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from earmark.index.kernels.budget import split_by_budget
from earmark.index.kernels.code_table import BLOCK_RUNS, RUN, CodeTable, count_span_units
from earmark.index.kernels.zcr import BINS

# Groups are bounded by this many of the query's largest bins. The rest are assumed to match.
COARSE_BIN_COUNT = 48
# Deficits are summed in this many parts, so that a part rarely overflows uint8.
_DEFICIT_PARTS = 2
_LAGS_PER_STEP = 16
# A sort key is `major * _KEY_RADIX + minor`, where `minor` is a frame or a recording index.
_KEY_RADIX = 1 << 32


class Windows(NamedTuple):
    """The windows that passed, as `(n,)` tensors, and the amount of work that found them."""

    query_index: Tensor
    recording_index: Tensor
    start_frame: Tensor  # An index into the table's codes.
    shared_frames: Tensor  # Eq. 1.
    bounds: int  # The number of bounds that were computed.
    evaluated: int  # The number of windows for which eq. 1 was computed.

    def select(self, indices: Tensor) -> "Windows":
        """Return the windows at `indices`, or under a mask, with the same amount of work."""
        return Windows._make([*(field[indices] for field in self[:4]), *self[4:]])


def search_windows(
    table: CodeTable,
    queries: Tensor,
    *,
    thresholds: Tensor,
    is_allowed: Tensor,
    variable: bool = True,
) -> Windows:
    """Find windows that share at least `thresholds` frames with `(queries, BINS)` histograms.

    With the `variable` threshold, the result is the best window of each recording; otherwise it is
    the best of each run. Of equal windows, the first wins. Results are sorted by query.
    `thresholds` is `(queries,)` and must be positive. `is_allowed` is a `(recordings,)` mask.
    """
    if not (len(table.run_recordings) and len(queries)):
        empty = thresholds[:0].long()
        return Windows(empty, empty, empty, empty, 0, 0)
    parts = []
    for query_indices, max_frames in _split_queries(table, queries.sum(-1).tolist()):
        indices = torch.tensor(query_indices, device=queries.device)
        batch = QueryBatch(table, queries[indices], thresholds[indices], is_allowed, max_frames)
        windows = _search_batch(batch, variable)
        parts.append(windows._replace(query_index=indices[windows.query_index]))
    if len(parts) == 1:
        return parts[0]
    *fields, bound_counts, evaluated_counts = zip(*parts, strict=True)
    windows = Windows._make([*map(torch.cat, fields), sum(bound_counts), sum(evaluated_counts)])
    return windows.select(windows.query_index.argsort(stable=True))


def _split_queries(
    table: CodeTable, frame_counts: Sequence[int]
) -> Iterator[tuple[list[int], int]]:
    """Yield batches of queries that span equally many groups: their indices and maximum length."""
    by_span = defaultdict[tuple[int, int], list[int]](list)
    for index, frame_count in enumerate(frame_counts):
        group_runs = table.get_coarse_table(frame_count).group_runs
        by_span[group_runs, count_span_units(frame_count, group_runs)].append(index)
    for indices in by_span.values():
        # If nothing is pruned, each query needs several indices for every run.
        item_bytes = 48 * len(table.counts)
        for chunk in split_by_budget(
            len(indices), item_bytes=item_bytes, device=table.counts.device
        ):
            yield indices[chunk], max(frame_counts[index] for index in indices[chunk])


class QueryBatch:
    """Queries of up to `max_frames` frames. Methods take `(n,)` query indices, and blocks or runs.

    They read with `index_select` and compute in the narrowest integers: both are several times as
    fast on a CPU as subscripts and int64.
    """

    def __init__(
        self,
        table: CodeTable,
        queries: Tensor,
        thresholds: Tensor,
        is_allowed: Tensor,
        max_frames: int,
    ) -> None:
        self.table, self.thresholds, self._is_allowed = table, thresholds, is_allowed
        self.coarse = table.get_coarse_table(max_frames)
        self._histograms, self._frame_counts = queries.short(), queries.sum(-1)
        self._span_runs = count_span_units(self._frame_counts, 1)
        self._end_frames = table.compute_end_frames(is_allowed)
        counts, bins = (field.T for field in queries.topk(COARSE_BIN_COUNT))
        coarse_counts = self.coarse.counts
        counts = counts.clamp(max=torch.iinfo(coarse_counts.dtype).max).to(coarse_counts.dtype)
        self._top_counts = counts.reshape(-1, _DEFICIT_PARTS, len(queries), 1)
        self._max_frames, self._max_deficits = (
            max_frames,
            (self._frame_counts - thresholds).short()[:, None],
        )
        self._top_offsets = bins * coarse_counts.shape[1]

    def prefilter_blocks(self) -> Tensor:
        """Return the `(queries, blocks)` mask of the blocks in which a window may pass."""
        recordings, device = self.table.run_recordings, self._frame_counts.device
        runs = torch.arange(0, len(recordings), BLOCK_RUNS, device=device)
        last_runs = (runs + BLOCK_RUNS - 1).clamp_(max=len(recordings) - 1)
        allowed_counts = F.pad(self._is_allowed.cumsum(0), (1, 0))
        has_allowed = allowed_counts[recordings[last_runs] + 1] > allowed_counts[recordings[runs]]
        end_runs = last_runs + self._span_runs[:, None]
        counts = self._count_codes(runs.expand_as(end_runs).flatten(), end_runs.flatten())
        # A span is under 65,536 frames, so a count that overflowed is negative: saturate it.
        counts.bitwise_or_(counts >> 15).bitwise_and_(torch.iinfo(torch.int16).max)
        bounds = _intersect_counts(counts.view(*end_runs.shape, BINS), self._histograms[:, None])
        return (bounds >= self.thresholds[:, None]) & has_allowed

    def prefilter_groups(self, query: Tensor, block: Tensor) -> Tensor:
        """Return the `(n, groups per block)` mask, 1 where a window of the group may pass.

        A window lacks at least the frames that its group's span lacks in the query's largest bins.
        An overflow in their sum only lowers that deficit, so it never prunes a passing window.
        """
        coarse, block_groups = self.coarse, self.coarse.may_overflow.shape[1]
        span_groups = count_span_units(self._max_frames, coarse.group_runs)
        rows = coarse.counts.view(-1).unfold(0, block_groups + span_groups, 1)
        row_indices = self._select_query_values(self._top_offsets, query, 1) + block * block_groups
        totals = rows.index_select(0, row_indices.flatten())
        counts = totals[:, span_groups:] - totals[:, :block_groups]
        counts = counts.view(-1, _DEFICIT_PARTS, len(block), block_groups)
        limits = self._select_query_values(self._top_counts, query, 2)
        shared = torch.minimum(counts, limits, out=counts).sum(0, dtype=counts.dtype)
        deficits = (limits.sum(0, dtype=counts.dtype) - shared).short().sum(0, dtype=torch.int16)
        # At most one bin of a span overflows, and adds at most the query's largest count.
        may_overflow = coarse.may_overflow.index_select(0, block).short()
        deficits.sub_(may_overflow.mul_(limits[0, 0]))
        return deficits.le_(self._select_query_values(self._max_deficits, query))

    def compute_bounds(self, query: Tensor, run: Tensor) -> Tensor:
        """Return the `(n,)` upper bounds of eq. 1, in frames, for the windows of each run."""
        counts = self._count_codes(run, run + self._select_query_values(self._span_runs, query))
        return _intersect_counts(counts, self._select_query_values(self._histograms, query))

    def compute_last_offsets(self, query: Tensor, run: Tensor) -> Tensor:
        """Return the `(n,)` starts of the last window of each run's recording, in frames.

        Each is relative to its run, and negative if the run has no window or isn't allowed.
        """
        recordings = self.table.run_recordings
        end_frames = self._end_frames.index_select(
            0, recordings[run.clamp(max=len(recordings) - 1)]
        )
        return end_frames.sub_(self._select_query_values(self._frame_counts, query)).sub_(
            run, alpha=RUN
        )

    def evaluate_runs(self, query: Tensor, run: Tensor) -> Tensor:
        """Return the `(n,)` sort keys of each run's best window. Each run must have a window."""
        frame_count = self._select_query_values(self._frame_counts, query)
        offsets = torch.arange(RUN, device=run.device, dtype=torch.int16)
        first_start, last_code = run * RUN, len(self.table.codes) - RUN
        tail_run = run + frame_count // RUN
        tail, leaving, entering = (
            self.table.codes.unfold(0, RUN, 1).index_select(0, start.clamp(max=last_code))
            for start in (tail_run * RUN, first_start, first_start + frame_count)
        )
        counts = self._count_codes(run, tail_run)
        in_window = (offsets < (frame_count % RUN)[:, None]).short().expand_as(tail)
        counts.scatter_add_(1, tail.long(), in_window)
        surplus = counts.sub_(self._select_query_values(self._histograms, query))
        # Each step of the window is two events: a frame leaves, and then a frame enters.
        events = torch.stack([leaving.T, entering.T], 1)[:-1].flatten(0, 1)
        row_starts = torch.arange(0, surplus.numel(), BINS, device=run.device, dtype=torch.int32)
        indices = events.int().add_(row_starts).flatten()
        initial = surplus.view(-1).index_select(0, indices).view(events.shape)
        repeats = _count_signed_repeats(events)
        # A frame counts when it enters a bin with no surplus, or leaves one with none.
        changes = (initial[1::2] + repeats[1::2]).le_(0).sub_((initial[::2] - repeats[::2]).lt_(0))
        first_shared = surplus.clamp_(max=0).sum(-1, dtype=torch.int16) + frame_count
        # A product with a triangular matrix is a faster `cumsum`, and exact for these integers.
        triangle = torch.full((RUN, RUN - 1), float(RUN), device=run.device).tril_(-1)
        local_keys = (triangle @ changes.float()).short().sub_(offsets[:, None])
        last_offset = self.compute_last_offsets(query, run).clamp_(max=RUN).short()
        is_outside = (offsets[:, None] - last_offset).gt_(0)
        max_keys = local_keys.sub_(is_outside, alpha=4 * RUN * RUN).amax(0).long() + (RUN - 1)
        return _encode_key(first_shared + max_keys // RUN, first_start + (RUN - 1 - max_keys % RUN))

    def _count_codes(self, first_run: Tensor, end_run: Tensor) -> Tensor:
        """Return the `(n, BINS)` histograms of the runs from `first_run` up to `end_run`."""
        totals = self.table.counts
        end_totals = totals.index_select(0, end_run.clamp(max=len(totals) - 1))
        return end_totals.sub_(totals.index_select(0, first_run))

    def _select_query_values(self, values: Tensor, query: Tensor, dim: int = 0) -> Tensor:
        """Index per-query `values` along `dim`. Those of a single query broadcast instead."""
        return values if len(self._frame_counts) == 1 else values.index_select(dim, query)


def _intersect_counts(counts: Tensor, histograms: Tensor) -> Tensor:
    """Return eq. 1, in frames, of `(..., BINS)` counts, which it overwrites, and histograms."""
    return torch.minimum(counts, histograms, out=counts).sum(-1, dtype=torch.int16)


def _count_signed_repeats(events: Tensor) -> Tensor:
    """Count the occurrences so far of each of `(events, n)` codes: -1 at odd lags, +1 at even."""
    padded = F.pad(events, (0, 0, _LAGS_PER_STEP - 1, 0), value=BINS)
    totals = torch.zeros_like(events)
    for lag in range(0, len(events), _LAGS_PER_STEP):
        row_count = len(events) - lag
        earlier = padded.unfold(0, row_count, 1)[:_LAGS_PER_STEP].mT
        is_equal = torch.eq(earlier, events[lag:], out=events.new_empty(earlier.shape))
        odd, even = is_equal.view(-1, 2, *earlier.shape[1:]).sum(0, dtype=torch.uint8)
        totals[lag:].add_(even).sub_(odd)
    return totals.view(torch.int8).short()


def run_stage(
    stage: Callable[[Tensor, Tensor], Tensor], query: Tensor, position: Tensor, item_bytes: int
) -> Tensor:
    """Apply a stage of `QueryBatch` to `(n,)` pairs, at least one, within the memory budget."""
    chunks = split_by_budget(len(query), item_bytes=item_bytes, device=query.device)
    return torch.cat([stage(query[chunk], position[chunk]) for chunk in chunks])


def _search_batch(batch: QueryBatch, variable: bool) -> Windows:
    """Run the stages of `batch` from coarse to fine, each on the survivors of the previous one."""
    block_mask = batch.prefilter_blocks()
    query, block = block_mask.nonzero().unbind(1)
    bound_count, run_count = block_mask.numel(), len(batch.table.run_recordings)
    if not len(query):
        return Windows(query, query, query, query, bound_count, 0)
    group_mask = run_stage(batch.prefilter_groups, query, block, 2 * COARSE_BIN_COUNT * BLOCK_RUNS)
    pair, group = group_mask.nonzero().unbind(1)
    group_runs = batch.coarse.group_runs
    first_run = block.index_select(0, pair).mul_(BLOCK_RUNS).add_(group, alpha=group_runs)
    run = torch.stack([first_run + offset for offset in range(group_runs)], 1).flatten()
    query = torch.stack([query.index_select(0, pair)] * group_runs, 1).flatten()
    bound_count += group_mask.numel() + len(run)
    if not len(query):
        return Windows(query, query, query, query, bound_count, 0)
    bounds = run_stage(batch.compute_bounds, query, run.clamp(max=run_count), 16 * BINS)
    passing = (bounds >= batch.thresholds.index_select(0, query)).nonzero()[:, 0]
    passing = passing[batch.compute_last_offsets(query[passing], run[passing]) >= 0]
    query, run, bounds = (field.index_select(0, passing) for field in (query, run, bounds))
    recording = batch.table.run_recordings.index_select(0, run).long()

    def evaluate_runs(indices: Tensor | slice) -> Tensor:
        if not len(runs := run[indices]):
            return runs
        return run_stage(batch.evaluate_runs, query[indices], runs, 64 * RUN)

    if variable:
        # Each recording's run with the highest bound goes first, and raises the threshold.
        pairs, pair = torch.unique(query * _KEY_RADIX + recording, return_inverse=True)
        bound_keys, best_keys = _encode_key(bounds.long(), run * RUN), torch.full_like(pairs, -1)
        is_top = bound_keys == best_keys.scatter_reduce(0, pair, bound_keys, "amax")[pair]
        top_indices = is_top.nonzero()[:, 0]
        best_keys[pair[top_indices]] = evaluate_runs(top_indices)
        other_indices = (~is_top & (bound_keys > best_keys[pair])).nonzero()[:, 0]
        best_keys.scatter_reduce_(0, pair[other_indices], evaluate_runs(other_indices), "amax")
        query, recording = pairs // _KEY_RADIX, pairs % _KEY_RADIX
        evaluated_run_count = len(top_indices) + len(other_indices)
    else:
        best_keys, evaluated_run_count = evaluate_runs(slice(None)), len(run)
    passing = (best_keys >= batch.thresholds[query] * _KEY_RADIX).nonzero()[:, 0]
    query, recording, best_keys = query[passing], recording[passing], best_keys[passing]
    start_frame, shared_frames = _KEY_RADIX - 1 - best_keys % _KEY_RADIX, best_keys // _KEY_RADIX
    return Windows(
        query, recording, start_frame, shared_frames, bound_count, evaluated_run_count * RUN
    )


def _encode_key(shared_frames: Tensor, start_frame: Tensor) -> Tensor:
    """Return `(n,)` keys that are highest for the most shared frames, then the earliest start."""
    return shared_frames * _KEY_RADIX + (_KEY_RADIX - 1 - start_frame)
