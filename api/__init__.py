"""The types that the embedded index and the remote client share. Imports neither torch nor gRPC."""

from earmark.api.archive import Archive
from earmark.api.audio import Audio, PcmFormat
from earmark.api.errors import (
    AlreadyExistsError,
    EarmarkError,
    InvalidInputError,
    NotFoundError,
    StorageError,
    UnavailableError,
)
from earmark.api.requests import NewRecording
from earmark.api.results import (
    AddResult,
    Cluster,
    ClusterResult,
    Match,
    Neighbour,
    Point,
    Recording,
    RecordingPage,
    SearchResult,
    Segment,
    SimilarResult,
    Stats,
    VectorClusters,
)

__all__ = [
    "AddResult",
    "AlreadyExistsError",
    "Archive",
    "Audio",
    "Cluster",
    "ClusterResult",
    "EarmarkError",
    "InvalidInputError",
    "Match",
    "Neighbour",
    "NewRecording",
    "NotFoundError",
    "PcmFormat",
    "Point",
    "Recording",
    "RecordingPage",
    "SearchResult",
    "Segment",
    "SimilarResult",
    "Stats",
    "StorageError",
    "UnavailableError",
    "VectorClusters",
]
