"""Mean-shift of the caller's own vectors."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from earmark.api.errors import InvalidInputError
from earmark.api.requests import Progress, Scale, ignore_progress
from earmark.api.vectors import as_vectors
from earmark.index.cluster.bandwidth import estimate_by_persistence
from earmark.index.cluster.grouping import PointClusters, cluster_points
from earmark.index.kernels.budget import HOST
from earmark.index.kernels.mean_shift import find_nearest_neighbours
from earmark.index.runtime.device import select_device


@torch.inference_mode()
def cluster_vectors(
    vectors: NDArray[np.floating[Any]],
    scale: Scale,
    device: torch.device,
    progress: Progress = ignore_progress,
) -> PointClusters:
    """Cluster `(n, m)` finite vectors."""
    points = torch.tensor(vectors, dtype=torch.float64, device=HOST)
    if not len(points):
        return PointClusters(points.new_zeros(0, dtype=torch.long), points, scale.bandwidth or 0)
    return cluster_points(
        points, scale, estimate_by_persistence, device=device, corrected=False, progress=progress
    )


class MeanShift:
    """Gaussian mean-shift, in the style of scikit-learn's estimators.

    `bandwidth` is the kernel's standard deviation, and by default comes from the data. A `detail`
    above 1 divides it, for finer clusters. After `fit`, label 0 is the largest cluster.
    """

    labels_: NDArray[np.int64]
    cluster_centers_: NDArray[np.float64]
    bandwidth_: float
    n_features_in_: int

    def __init__(
        self, *, bandwidth: float | None = None, detail: float = 1, device: str = "auto"
    ) -> None:
        self.bandwidth, self.detail, self.device = bandwidth, detail, device

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Cluster the `(n, m)` vectors `X`. `y` is ignored."""
        vectors, scale = as_vectors(X), Scale(self.bandwidth, self.detail)
        labels, centres, self.bandwidth_ = cluster_vectors(
            vectors, scale, select_device(self.device)
        )
        self.labels_, self.cluster_centers_ = labels.numpy(), centres.numpy()
        self.n_features_in_ = vectors.shape[1]
        return self

    def fit_predict(self, X: ArrayLike, y: object = None) -> NDArray[np.int64]:
        """Cluster `X`, and return its `(n,)` labels."""
        return self.fit(X).labels_

    def predict(self, X: ArrayLike) -> NDArray[np.int64]:
        """Return the `(n,)` labels of the centres that are nearest to the `(n, m)` vectors `X`."""
        if not len(getattr(self, "cluster_centers_", ())):
            raise InvalidInputError("fit the estimator to some vectors first")
        vectors, centres = as_vectors(X), self.cluster_centers_
        if not len(vectors):
            return np.zeros(0, np.int64)
        if vectors.shape[1] != self.n_features_in_:
            raise InvalidInputError(
                f"expected {self.n_features_in_} features, not {vectors.shape[1]}"
            )
        points, references = (torch.from_numpy(item - centres[0]) for item in (vectors, centres))
        return find_nearest_neighbours(points, references, 0)[1].numpy()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the arguments of the constructor."""
        return {"bandwidth": self.bandwidth, "detail": self.detail, "device": self.device}

    def set_params(self, **params: Any) -> Self:
        """Set arguments of the constructor."""
        if unknown := params.keys() - self.get_params().keys():
            raise InvalidInputError(f"MeanShift has no parameter {min(unknown)!r}")
        vars(self).update(params)
        return self

    def __sklearn_tags__(self) -> Any:
        """scikit-learn calls this, in a pipeline or a search, so by then it is installed."""
        from sklearn.utils import Tags, TargetTags

        return Tags("clusterer", TargetTags(required=False))
