"""Splits large results into the messages of a stream, and joins them again."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, cast

from google.protobuf.message import Message

from earmark.api.results import Cluster, ClusterResult, DuplicateGroup, VectorClusters
from earmark.v1 import earmark_pb2 as pb
from earmark.v1.convert import from_message, to_message

# With ids of the greatest length, in members and in segments, this is still under 4 MiB.
_PART_MEMBERS = 400
_PART_BYTES = 1 << 20
PART_VALUES = 1 << 18


def split_clusters(result: ClusterResult) -> Iterator[pb.StreamClustersResponse]:
    """Yield each cluster in parts, and then the bandwidth."""
    response_type = pb.StreamClustersResponse
    for cluster, continues in _split_groups(result.clusters):
        yield to_message(response_type, None, progress=1, cluster=cluster, continues=continues)
    yield response_type(progress=1, bandwidth=result.bandwidth)


def join_clusters(responses: Iterable[pb.StreamClustersResponse]) -> ClusterResult:
    """Invert `split_clusters`, ignoring progress messages."""
    joined, bandwidth = list[pb.Cluster](), 0.0
    for response in responses:
        bandwidth = response.bandwidth
        _append_group(joined, response, "cluster")
    return ClusterResult([from_message(Cluster, cluster) for cluster in joined], bandwidth)


def split_duplicates(groups: list[DuplicateGroup]) -> Iterator[pb.FindDuplicatesResponse]:
    """Yield each group in parts."""
    response_type = pb.FindDuplicatesResponse
    for group, continues in _split_groups(groups):
        yield to_message(response_type, None, progress=1, group=group, continues=continues)
    yield response_type(progress=1)


def join_duplicates(responses: Iterable[pb.FindDuplicatesResponse]) -> list[DuplicateGroup]:
    """Invert `split_duplicates`, ignoring progress messages."""
    joined: list[pb.DuplicateGroup] = []
    for response in responses:
        _append_group(joined, response, "group")
    return [from_message(DuplicateGroup, group) for group in joined]


def pack_results[AnyMessage: Message](
    message_type: type[AnyMessage], progress: float, results: Iterable[Any]
) -> Iterator[AnyMessage]:
    """Put results in the `results` of one message or more, of about `_PART_BYTES` at most."""
    part, part_bytes = list[Message](), 0
    for result in results:
        (item,) = cast(Any, to_message(message_type, None, results=[result])).results
        if part and part_bytes + item.ByteSize() > _PART_BYTES:
            yield to_message(message_type, None, progress=progress, results=part)
            part, part_bytes = [], 0
        part.append(item)
        part_bytes += item.ByteSize()
    yield to_message(message_type, None, progress=progress, results=part)


def _split_groups(groups: Iterable[Any]) -> Iterator[tuple[Any, bool]]:
    for group in groups:
        for start in range(0, len(group.segments), _PART_MEMBERS):
            lists = {
                name: value[start : start + _PART_MEMBERS]
                for name, value in vars(group).items()
                if isinstance(value, list)
            }
            yield dataclasses.replace(group, **lists), start > 0


def _append_group(joined: list[Any], response: Any, field: str) -> None:
    if response.continues:
        joined[-1].MergeFrom(getattr(response, field))
    elif response.HasField(field):
        joined.append(getattr(response, field))


def split_vectors(result: VectorClusters) -> Iterator[pb.ClusterVectorsResponse]:
    """Yield the labels and the flattened centres in parts."""
    centres = [value for centre in result.centres for value in centre]
    for start in range(0, max(1, len(result.labels), len(centres)), PART_VALUES):
        part = slice(start, start + PART_VALUES)
        yield pb.ClusterVectorsResponse(
            progress=1,
            labels=result.labels[part],
            centres=centres[part],
            bandwidth=result.bandwidth,
        )


def join_vectors(responses: Iterable[pb.ClusterVectorsResponse], dimensions: int) -> VectorClusters:
    """Invert `split_vectors`, ignoring progress messages."""
    joined = pb.ClusterVectorsResponse()
    for response in responses:
        joined.MergeFrom(response)
    centres = [
        joined.centres[start : start + dimensions]
        for start in range(0, len(joined.centres), dimensions)
    ]
    return VectorClusters(list(joined.labels), centres, joined.bandwidth)
