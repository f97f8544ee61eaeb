"""Extracts everything that the index stores of a recording, as named columns."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from earmark.index.audio.decode import Samples
from earmark.index.features import audio_class, embeddings, frames, wavelet
from earmark.index.features.chunking import PaddedChunk, split_samples
from earmark.index.features.columns import (
    AUDIO_CLASS_COLUMN,
    CEPSTRA_COLUMN,
    CODES_COLUMN,
    EMBEDDINGS_COLUMN,
    GAUSSIAN_COLUMNS,
    HISTOGRAM_COLUMN,
    WAVELET_COLUMN,
)
from earmark.index.features.grid import BLOCK_SAMPLES, FRAME_SAMPLES, MARGIN_SAMPLES, STEP_SAMPLES
from earmark.index.features.packing import PackedAudio, mask_present_rows, pack_audio
from earmark.index.kernels import divergence, zcr
from earmark.index.model.weights import Model

type Columns = dict[str, Tensor]

# An intermediate column, from which the Gaussian columns are computed. It isn't stored.
_MOMENTS_COLUMN = "moments"
# The number of samples that one row covers, by column.
_ROW_SAMPLES = {
    **dict.fromkeys((CODES_COLUMN, CEPSTRA_COLUMN), FRAME_SAMPLES),
    EMBEDDINGS_COLUMN: STEP_SAMPLES,
    **dict.fromkeys((AUDIO_CLASS_COLUMN, WAVELET_COLUMN), BLOCK_SAMPLES),
}


def extract_columns(chunks: Iterable[Samples], model: Model) -> Iterator[Columns]:
    """Yield the host columns of each chunk of one recording, then its one-row summary columns."""
    profile = Profile(torch.device("cpu"))
    for padded in split_samples(chunks, model.device):
        packed = pack_audio([padded], model.device, margin_samples=MARGIN_SAMPLES)
        columns = download_columns(compute_packed_columns(packed, model))
        profile.histogram += columns[HISTOGRAM_COLUMN]
        profile.moments += columns[_MOMENTS_COLUMN]
        yield _slice_recording(columns, 0, len(padded) - 2 * MARGIN_SAMPLES)
    yield profile.compute_columns()


def extract_columns_batch(model: Model, recordings: Sequence[Samples]) -> list[Columns]:
    """As `extract_columns`, for several whole recordings, with one upload and one download."""
    packed = pack_audio(recordings, model.device)
    columns = download_columns(compute_packed_columns(packed, model))
    summaries = _compute_summaries(columns[HISTOGRAM_COLUMN], columns[_MOMENTS_COLUMN])
    return [
        _slice_recording(columns, packed.first_blocks[index], len(samples))
        | {name: column[index : index + 1] for name, column in summaries.items()}
        for index, samples in enumerate(recordings)
    ]


def compute_packed_columns(packed: PackedAudio, model: Model) -> Columns:
    """Return the columns of all of `packed`, with one histogram and moments per recording.

    No operation here depends on a tensor's values, so none synchronises with the host.
    """
    padded, sample_counts = packed.padded, packed.block_sample_counts
    codes, cepstra = frames.extract_frame_features(padded, model)
    is_present = mask_present_rows(sample_counts, FRAME_SAMPLES)
    codes = codes.view_as(is_present) | (~is_present).byte() * frames.SILENT
    sums = _sum_frames(codes, cepstra.view(*codes.shape, -1))
    histogram, moments = (
        by_block.new_zeros((len(packed.first_blocks), *by_block.shape[1:])).index_add_(
            0, packed.block_recordings, by_block
        )
        for by_block in sums
    )
    step_embeddings = embeddings.compute_embeddings(padded, model, phases=1)
    # A pause takes the class of its surroundings, but long silence or noise has no audio class.
    is_classifiable = (
        step_embeddings.auxiliary_outputs[0, :, embeddings.STATIONARITY]
        < embeddings.MAX_SEARCHABLE_STATIONARITY
    )
    is_audible = mask_present_rows(sample_counts, STEP_SAMPLES) & is_classifiable.view(
        len(codes), -1
    )
    levels = embeddings.compute_mel_levels(padded, model)
    return {
        CODES_COLUMN: codes.flatten(),
        CEPSTRA_COLUMN: cepstra[0],
        EMBEDDINGS_COLUMN: embeddings.pack_rows(step_embeddings, model)[0],
        AUDIO_CLASS_COLUMN: audio_class.compute_block_sums(levels[0], is_audible, model),
        WAVELET_COLUMN: wavelet.compute_block_sums(padded[0], sample_counts, model),
        HISTOGRAM_COLUMN: histogram,
        _MOMENTS_COLUMN: moments,
    }


def download_columns(columns: Columns) -> Columns:
    """Copy `columns` to the host in one transfer."""
    # In order of decreasing item size, each column is aligned.
    names = sorted(columns, key=lambda name: -columns[name].itemsize)
    parts = [columns[name].flatten().view(torch.uint8) for name in names]
    host_parts = torch.split(torch.cat(parts).cpu(), [len(part) for part in parts])
    by_name = dict(zip(names, host_parts, strict=True))
    return {
        name: by_name[name].view(column.dtype).view(column.shape)
        for name, column in columns.items()
    }


def extract_chunk_features(
    chunk: PaddedChunk, model: Model, *, phases: int = 1
) -> tuple[Tensor, Tensor]:
    """Return `(frames * phases,)` codes and `(frames, CEPSTRA)` MFCCs.

    Frames that only pad the last step are marked silent.
    """
    codes, cepstra = frames.extract_frame_features(chunk.padded_samples, model, phases=phases)
    codes[-(-chunk.sample_count // FRAME_SAMPLES) * phases :] |= frames.SILENT
    return codes, cepstra


class Profile:
    """Accumulates the ZCR histogram and the MFCC moments of a recording's non-silent frames."""

    def __init__(self, device: torch.device) -> None:
        shape = 1, frames.CEPSTRA, frames.CEPSTRA
        self.histogram = torch.zeros((1, zcr.BINS), dtype=torch.int32, device=device)
        self.moments = torch.zeros(shape, dtype=torch.float64, device=device)

    def add(self, codes: Tensor, cepstra: Tensor) -> None:
        """Accumulate `(frames,)` codes and their `(frames, CEPSTRA)` cepstra."""
        histogram, moments = _sum_frames(codes, cepstra)
        self.histogram += histogram
        self.moments += moments

    def compute_columns(self) -> Columns:
        """Return one row of the histogram and Gaussian columns."""
        return _compute_summaries(self.histogram, self.moments)


def _sum_frames(codes: Tensor, cepstra: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(..., BINS)` histograms and `(..., CEPSTRA, CEPSTRA)` moments of non-silent frames.

    `codes` is `(..., frames)`, and `cepstra` is `(..., frames, CEPSTRA)`.
    """
    is_non_silent = frames.is_non_silent_code(codes)
    moments = divergence.compute_moments(frames.get_mfccs(cepstra).double(), is_non_silent)
    return zcr.compute_histograms(codes, is_non_silent), moments


def _compute_summaries(histogram: Tensor, moments: Tensor) -> Columns:
    """Return the summary columns for `(n, BINS)` histograms and their MFCC moments."""
    gaussian = divergence.compute_gaussian(moments)
    matrices = {name: value.float() for name, value in zip(GAUSSIAN_COLUMNS, gaussian, strict=True)}
    return {HISTOGRAM_COLUMN: histogram, **matrices}


def _slice_recording(columns: Columns, first_block: int, sample_count: int) -> Columns:
    """Return the rows that cover the whole steps of one recording."""
    start_sample = first_block * BLOCK_SAMPLES
    end_sample = start_sample + sample_count + -sample_count % STEP_SAMPLES
    return {
        name: columns[name][start_sample // row_samples : -(-end_sample // row_samples)]
        for name, row_samples in _ROW_SAMPLES.items()
    }
