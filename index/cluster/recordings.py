"""Clusters an index's recordings, or audio segments of them."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from earmark.api.cancellation import raise_if_cancelled
from earmark.api.requests import ClusterOptions, Progress
from earmark.api.results import Cluster, ClusterResult, Point, Segment
from earmark.index.cluster import items
from earmark.index.cluster.grouping import cluster_points
from earmark.index.cluster.spaces import SPACES
from earmark.index.features.grid import BLOCK_SAMPLES, SAMPLE_RATE
from earmark.index.kernels.budget import HOST, select_work_device
from earmark.index.kernels.pca import compute_pca
from earmark.index.model.weights import Model
from earmark.index.store.snapshot import Snapshot

_MIN_DEVICE_BLOCKS = 1_000_000


class _Member(NamedTuple):
    segment: Segment
    row: int  # In the features and the points. A member joined from several keeps its first's.


class ItemFeatures(NamedTuple):
    """Some items, their `(items, features)` features, and the mask of those that have any.

    The tensors are on the host.
    """

    segments: list[Segment]
    features: Tensor
    is_audible: Tensor


def cluster_recordings(
    parts: Sequence[ItemFeatures], options: ClusterOptions, progress: Progress, model: Model
) -> ClusterResult:
    """Cluster the items of every segment and shard."""
    space = SPACES[options.features]
    if not parts:
        return ClusterResult([], options.bandwidth or 0)
    segments = [segment for part in parts for segment in part.segments]
    # In the order of the ids, so that the order of adding changes nothing.
    order = sorted(range(len(segments)), key=lambda n: _get_track_key(segments[n]))
    columns = list(zip(*parts, strict=True))[1:]
    features, is_audible = (torch.cat(column)[order] for column in columns)
    labels, bandwidth = torch.full_like(is_audible, -1, dtype=torch.long), options.bandwidth or 0
    points = features.new_zeros((len(order), 2))
    if is_audible.any():
        projected = space.project_features(features[is_audible])
        points = projected.new_zeros((len(order), projected.shape[1])).index_put_(
            (is_audible,), projected
        )
        labels[is_audible], _, bandwidth = cluster_points(
            projected,
            options,
            space.estimate_bandwidth,
            device=model.device,
            corrected=True,
            progress=progress,
        )
    coordinates = compute_pca(points)[0][:, :2].tolist() if options.points else None
    clusters = []
    for label, members in _collect_members([segments[n] for n in order], labels.tolist()).items():
        rows = [member.row for member in members]
        member_segments = [member.segment for member in members]
        typical = member_segments[int((points[rows] - points[rows].mean(0)).norm(dim=1).argmin())]
        cluster = Cluster(
            members=[segment.id for segment in member_segments],
            size=len(member_segments),
            duration_seconds=sum(
                segment.end_seconds - segment.start_seconds for segment in member_segments
            ),
            typical=typical,
            name=space.name_cluster(features[rows].mean(0)) if label >= 0 else "",
            singletons=label < 0,
            segments=member_segments,
            points=[Point(*coordinates[row]) for row in rows] if coordinates else [],
        )
        clusters.append(cluster)
    clusters.sort(key=lambda cluster: (cluster.singletons, -cluster.size))
    return ClusterResult(clusters, bandwidth)


def extract_item_features(
    snapshot: Snapshot, options: ClusterOptions, model: Model
) -> list[ItemFeatures]:
    """Return the features of the selected items of each segment."""
    parts, requested_ids = [], set(options.ids or ())
    # The timbre of each partial item takes several small operations, whatever the total size.
    device = HOST if options.features == "timbre" else model.device
    block_count = sum(view.selected_sample_count for view in snapshot.views) // BLOCK_SAMPLES
    device = select_work_device(device, block_count, min_size=_MIN_DEVICE_BLOCKS)
    for view in snapshot.to_device(device).views:
        raise_if_cancelled()
        tracks = {
            s: view.get_track(s)
            for s in view.slots.tolist()
            if not requested_ids or view.ids[s] in requested_ids
        }
        if not tracks:
            continue
        slots = torch.tensor([*tracks], device=view.segment.device)
        if options.segments:
            view_items = items.create_segment_items(
                view.segment, slots, by_voice=options.features == "timbre"
            )
        else:
            view_items = items.create_track_items(view.segment, slots)
        item_tracks = map(tracks.__getitem__, view_items.slots.tolist())
        seconds = (view_items.get_block_ranges().double() * BLOCK_SAMPLES / SAMPLE_RATE).tolist()
        segments = [
            Segment(track.id, start, min(end, track.duration_seconds), track.channel)
            for track, (start, end) in zip(item_tracks, seconds, strict=True)
        ]
        features, is_audible = SPACES[options.features].extract_features(view_items)
        parts.append(ItemFeatures(segments, features.cpu(), is_audible.cpu()))
    return parts


def _collect_members(
    segments: Sequence[Segment], labels: Sequence[int]
) -> dict[int, list[_Member]]:
    """Return each label's members, joining adjacent audio segments of one cluster."""
    members = defaultdict[int, list[_Member]](list)
    for row, (segment, label) in enumerate(zip(segments, labels, strict=True)):
        if (
            row
            and label == labels[row - 1] >= 0
            and _get_track_key(segment) == _get_track_key(segments[row - 1])
        ):
            before, row = members[label].pop()
            segment = dataclasses.replace(segment, start_seconds=before.start_seconds)
        members[label].append(_Member(segment, row))
    return members


def _get_track_key(segment: Segment) -> tuple[str, int]:
    return segment.id, segment.channel or 0
