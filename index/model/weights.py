"""The constants that features and decisions depend on: settings, filter banks and weights.

An index stores no audio, so it stores a copy of the model that extracted its features.
"""

import dataclasses
import functools
import io
import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import resources
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from earmark.api.errors import StorageError
from earmark.index.kernels.budget import HOST
from earmark.index.kernels.embedding import stack_shifted_layers
from earmark.index.kernels.spectra import Bank, split_bank
from earmark.index.model import architecture
from earmark.index.runtime.stages import StageRunner

ARCHITECTURE = 2
# The matcher's centroids and decision weights for the embedding network of format 1, whose
# model file has none.
FORMAT_1_MATCHER = "format_1_matcher.npz"


@dataclass(frozen=True)
class Settings:
    """The model's scalar settings. The field names are part of the index format."""

    architecture: int = ARCHITECTURE
    # A frame this far below the peak of the surrounding second is silent.
    silence_db: float = 15
    # Mel bands are floored this far below that peak, so low-level noise can't change the MFCCs.
    mel_floor_db: float = 35
    # A frame below this level, relative to full scale, is silent regardless of that peak.
    quietest_db: float = -90


@dataclass(frozen=True, eq=False)
class Model:
    """Settings, and named tensors on one device. `architecture.get_shapes` lists their shapes."""

    settings: Settings
    tensors: Mapping[str, Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    @property
    def device(self) -> torch.device:
        """The device that holds the tensors."""
        return self["mfcc.bank"].device

    def to_host(self) -> "Model":
        """Return this model if it is on the host, or else a cached copy that is."""
        return self if self.device == HOST else self._host_copy

    @functools.cached_property
    def _host_copy(self) -> "Model":
        return Model(self.settings, {name: value.to(HOST) for name, value in self.tensors.items()})

    @property
    def is_pitch_invariant(self) -> bool:
        """Whether embeddings stay similar under every pitch change that a search covers."""
        return self.settings.architecture == 1

    def run_stage(
        self, stage: Callable[[Tensor, "Model"], Tensor], inputs: NDArray[Any]
    ) -> NDArray[Any]:
        """Run a dense stage on this model's device: see `StageRunner`."""
        return self._stage_runner.run(stage, lambda tensor: stage(tensor, self), inputs)

    @functools.cached_property
    def _stage_runner(self) -> StageRunner:
        return StageRunner(self.device, uses_graphs=self.device.type == "cuda")

    @functools.cached_property
    def host_centroids(self) -> Mapping[int, Tensor]:
        """The `(2, HALF_CODE_BITS, count)` centroids of each codebook, by `count`."""
        counts = architecture.CENTROID_COUNTS
        return {count: self.to_host()[f"lists.centroids{count}"] for count in counts}

    @functools.cached_property
    def confidence_weights(self) -> NDArray[np.float32]:
        """The `(EVIDENCE_COUNT,)` weights that map a span's evidence to a confidence logit."""
        return self.to_host()["confidence"].numpy()

    @functools.cached_property
    def banks(self) -> Mapping[str, Bank]:
        """The mel filter banks in sparse form, by the prefix of their tensors' names."""
        return {name: split_bank(self[f"{name}.bank"]) for name in ("mfcc", "sketch")}

    @functools.cached_property
    def shifted_tensors(self) -> Mapping[str, Tensor]:
        """The tensors with which the embedding network undoes each of `PITCH_RATIOS`."""
        return stack_shifted_layers(self.tensors, architecture.PITCH_RATIOS)

    @classmethod
    def from_bytes(cls, content: bytes, device: torch.device | str = "cpu") -> Self:
        """Load a model file's `content`. Raises `StorageError` if it is corrupt or too new."""
        try:
            return cls._parse_archive(content, device)
        except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, TypeError, EOFError) as error:
            raise StorageError(f"the index's model is corrupt: {error}") from error

    @classmethod
    def _parse_archive(cls, content: bytes, device: torch.device | str) -> Self:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            settings = json.loads(arrays["settings"].item())
            if settings["architecture"] > ARCHITECTURE:
                raise StorageError(
                    f"the index's model has architecture {settings['architecture']}, and this"
                    f" release supports up to {ARCHITECTURE}: upgrade Earmark"
                )
            stored = dict(arrays)
        if "lists.centroids512" not in stored:
            stored |= _read_matcher_arrays(stored, settings["architecture"])
        tensors = {
            name: torch.tensor(array, dtype=torch.float32, device=device)
            for name, array in architecture.select_arrays(stored, settings["architecture"]).items()
        }
        # A product with a column-major matrix is a quarter faster for the few rows of one clip.
        tensors |= {
            name: tensor.T.contiguous().T
            for name, tensor in tensors.items()
            if name.endswith(".weight")
        }
        return cls(Settings(**settings), tensors)

    def find_difference(self, other: "Model") -> str:
        """Return the name of a setting or a tensor that differs in `other`, or else `""`."""
        for name, value in vars(self.settings).items():
            if value != getattr(other.settings, name):
                return name
        for name in sorted({*self.tensors, *other.tensors}):
            is_in_both = name in self.tensors and name in other.tensors
            if not (is_in_both and torch.equal(self[name], other[name])):
                return name
        return ""

    def to_bytes(self) -> bytes:
        """Serialise the model as a compressed NumPy archive."""
        arrays: dict[str, Any] = {name: value.cpu().numpy() for name, value in self.tensors.items()}
        file = io.BytesIO()
        np.savez_compressed(file, settings=json.dumps(dataclasses.asdict(self.settings)), **arrays)
        return file.getvalue()


def read_default_model() -> bytes:
    """Return the content of the model file that a new index starts with."""
    return _read_resource("model.npz")


def _read_matcher_arrays(stored: Mapping[str, NDArray[Any]], version: int) -> Mapping[str, Any]:
    """Return the arrays that `stored` lacks, if this release has them for the same embedding."""
    if version == 1:
        return dict(np.load(io.BytesIO(_read_resource(FORMAT_1_MATCHER))))
    shipped = dict(np.load(io.BytesIO(read_default_model())))
    names = [name for name in shipped if name.startswith("embedding.")]
    if not all(np.array_equal(stored[name], shipped[name]) for name in names):
        return {}
    return {name: shipped[name] for name in shipped if name.startswith("lists.")}


def _read_resource(name: str) -> bytes:
    return resources.files("earmark.index.model").joinpath(name).read_bytes()
