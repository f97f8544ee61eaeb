"""The names and shapes of the tensors that a model of each architecture must have."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from earmark.api.errors import StorageError
from earmark.index.kernels import embedding, mel_embedding

type Shapes = dict[str, tuple[int, ...]]
# Each layer's input count (taps times channels) and output count.
type Layers = Mapping[str, tuple[int, int]]

# The pitches, as ratios to the stored one, at which unexplained audio is tried: every 2.5%.
PITCH_BASE_LENGTH = 40
PITCH_RATIOS = tuple(PITCH_BASE_LENGTH / length for length in (37, 38, 39, 41, 42, 43, 44))
# The sizes of the codebooks for each half of a code. A larger segment uses a larger one.
CENTROID_COUNTS = 128, 256, 512
HALF_CODE_BITS = 128
ROW_MEASURE_COUNT = 32
EVIDENCE_COUNT = 12
_PAIR_MEASURE_COUNT = 2 * (ROW_MEASURE_COUNT + 1) + 57
_HIDDEN_WIDTH = 32
_AUDIO_CLASS_WIDTH = 64

VERIFIER_LAYERS = {
    "verifier.input": (ROW_MEASURE_COUNT, _HIDDEN_WIDTH),
    "verifier.near": (3 * _HIDDEN_WIDTH, _HIDDEN_WIDTH),
    "verifier.far": (5 * _HIDDEN_WIDTH, _HIDDEN_WIDTH),
    "verifier.path": (2 * _HIDDEN_WIDTH + 1, _HIDDEN_WIDTH),
    "verifier.row": (_HIDDEN_WIDTH, _HIDDEN_WIDTH),
    "verifier.output": (_HIDDEN_WIDTH, 1),
}
REPEATS_LAYERS = {
    "repeats.input": (_PAIR_MEASURE_COUNT, _HIDDEN_WIDTH),
    "repeats.hidden": (_HIDDEN_WIDTH, _HIDDEN_WIDTH),
    "repeats.output": (_HIDDEN_WIDTH, 1),
}
AUDIO_CLASS_LAYERS = {
    "character.frame": (4 * mel_embedding.BAND_COUNT, _AUDIO_CLASS_WIDTH),
    "character.syllable": (4 * _AUDIO_CLASS_WIDTH, _AUDIO_CLASS_WIDTH),
    "character.word": (4 * _AUDIO_CLASS_WIDTH, _AUDIO_CLASS_WIDTH),
    "character.output": (_AUDIO_CLASS_WIDTH, 4),
}
_COMMON_SHAPES: Shapes = {
    "mfcc.window": (256,),
    "mfcc.bank": (129, 32),
    "mfcc.dct": (32, 13),
    "zcr.filter": (128, 64),
    "zcr.edges": (3, 7),
    "sketch.window": (mel_embedding.WINDOW_SAMPLES,),
    "sketch.bank": (257, mel_embedding.BAND_COUNT),
    "wavelet.transform": (88, 64),
    "wavelet.window128": (128,),
    "wavelet.window256": (256,),
    "wavelet.bank": (259, 32),
    "wavelet.dct": (32, 12),
    "wavelet.lags": (65, 89),
    "two_stage.threshold": (2,),
    "two_stage.decision": (5,),
    "confidence": (EVIDENCE_COUNT,),
}
_EMBEDDING_SHAPES: Shapes = {
    "embedding.window": (embedding.WINDOW_SAMPLES,),
    "embedding.bank": (embedding.BIN_COUNT, embedding.BAND_COUNT),
    "embedding.interpolation": (embedding.BAND_COUNT, embedding.BIN_COUNT),
    "embedding.filter": (embedding.FILTER_TAPS, embedding.SIZE),
}


def get_shapes(version: int) -> Shapes:
    """Return the name and the shape of every tensor of architecture `version`."""
    if version not in (1, 2):
        raise StorageError(f"the index's model is corrupt: it has architecture {version!r}")
    network = mel_embedding if version == 1 else embedding
    shapes = _COMMON_SHAPES | {
        f"lists.centroids{count}": (2, HALF_CODE_BITS, count) for count in CENTROID_COUNTS
    }
    layers = network.LAYERS | AUDIO_CLASS_LAYERS | VERIFIER_LAYERS | REPEATS_LAYERS
    for name, (input_count, output_count) in layers.items():
        shapes |= {f"{name}.weight": (output_count, input_count), f"{name}.bias": (output_count,)}
    return shapes if version == 1 else shapes | _EMBEDDING_SHAPES


def select_arrays(arrays: Mapping[str, NDArray[Any]], version: int) -> dict[str, NDArray[Any]]:
    """Return the arrays that architecture `version` uses, after checking their shapes."""
    shapes = get_shapes(version)
    for name, shape in shapes.items():
        if name not in arrays or arrays[name].shape != shape:
            actual = f"has shape {arrays[name].shape}" if name in arrays else "is missing"
            raise StorageError(
                f"the index's model doesn't match architecture {version}: tensor {name!r} {actual},"
                f" and must have shape {shape}"
            )
    return {name: arrays[name] for name in shapes}
