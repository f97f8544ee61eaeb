"""The training audio: downloaded from Debian packages, decoded, and split by source."""

import functools
import hashlib
import itertools
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earmark.api.audio import Audio
from earmark.api.errors import InvalidInputError
from earmark.index.audio.decode import Decoder, Samples
from earmark.index.features.grid import SAMPLE_RATE
from training import synthesis
from training.degradation import LEVEL
from training.packages import join_utterances, unpack_package
from training.workers import parallel_map

_NO_VOICE = "$^"
# Package -> pattern whose group, in a file's path, names the voice. Files that don't match are
# music if they are long, and otherwise effects.
PACKAGES = {
    "ktuberling-data": r"sounds/([a-z]+)[^/]*/",
    "klettres-data": r"klettres/([^/]+)/",
    "tuxpaint-stamps-default": r"_(desc[^./]*)\.ogg",
    "hedgewars-data": r"voices/([^/]+)/",
    "codec2-examples": r"(wav)/(?:all|vk5qi|ve9qrp|hts\w+|kristoff|big_dog|cross|forig|morig)",
    "pocketsphinx-testdata": r"(librivox|cards)/",
    "0ad-data": r"audio/voice/([^/]+)/",
    "flare-game": _NO_VOICE,
    "freedroidrpg-data": _NO_VOICE,
    "megaglest-data": _NO_VOICE,
    "supertux-data": _NO_VOICE,
    "lincity-ng-data": _NO_VOICE,
    "hyperrogue-music": _NO_VOICE,
    "planetblupi-music-ogg": _NO_VOICE,
    "supertuxkart-data": _NO_VOICE,
}
_MUSIC_SECONDS = 20
_CALL_SECONDS = 60
_HELD_OUT_EVERY = 4
_CACHE_NAME = "recordings.npz"
# Sources of each audio class in each split, and their length, for the tiny configuration.
_SYNTHETIC_SOURCE_COUNT, _SYNTHETIC_SECONDS = 2, 20


@dataclass(frozen=True)
class Recording:
    """1-D audio at 8 kHz, with its class and its source."""

    audio_class: str  # "speech", "music" or "effects"
    source: str  # One voice, or one composition.
    samples: Samples

    @property
    def is_held_out(self) -> bool:
        """Whether the networks don't train on it, so that thresholds can be fitted on it."""
        return _is_held_out(self.source)


@functools.cache
def load_recordings(work_directory: Path) -> list[Recording]:
    """Return every recording. The packages are downloaded and decoded unless they are cached."""
    cache_path = work_directory / _CACHE_NAME
    if not cache_path.exists():
        directories = [work_directory / "packages" / package for package in PACKAGES]
        _write_cache(cache_path, itertools.chain(*parallel_map(_read_package, directories)))
    with np.load(cache_path) as arrays:
        keys = [(key, *key.split(" ", 2)[1:]) for key in arrays]
        return [Recording(audio_class, source, arrays[key]) for key, audio_class, source in keys]


def load_split(work_directory: Path, *, held_out: bool) -> list[Recording]:
    """Return the held-out recordings, or the training set."""
    recordings = load_recordings(work_directory)
    return [recording for recording in recordings if recording.is_held_out == held_out]


def cache_synthetic_recordings(work_directory: Path) -> None:
    """Cache a few minutes of synthesised audio, for `load_recordings` to use and not download."""
    recordings, seeds = [], itertools.count()
    for audio_class, held_out in itertools.product(("speech", "music", "effects"), (False, True)):
        sources = (f"synthetic/{audio_class}/{index}" for index in itertools.count())
        split_sources = (source for source in sources if _is_held_out(source) == held_out)
        for source in itertools.islice(split_sources, _SYNTHETIC_SOURCE_COUNT):
            samples = synthesis.synthesise_audio(audio_class, next(seeds), _SYNTHETIC_SECONDS)
            recordings.append(Recording(audio_class, source, samples))
    _write_cache(work_directory / _CACHE_NAME, recordings)


def _is_held_out(source: str) -> bool:
    return zlib.crc32(source.encode()) % _HELD_OUT_EVERY == 0


def _write_cache(path: Path, recordings: Iterable[Recording]) -> None:
    arrays = {
        f"{index} {recording.audio_class} {recording.source}": recording.samples
        for index, recording in enumerate(recordings)
    }
    np.savez(partial_path := path.with_suffix(".partial.npz"), allow_pickle=False, **arrays)
    partial_path.replace(path)


def _read_package(directory: Path) -> list[Recording]:
    groups, digests = defaultdict[tuple[str, str], list[Samples]](list), set[bytes]()
    for name, content in _iter_audio_files(directory):
        if (digest := hashlib.sha1(content).digest()) in digests:
            continue
        digests.add(digest)
        try:
            samples = np.concatenate(list(Decoder(Audio(content), SAMPLE_RATE)))
        except InvalidInputError:
            continue
        if (level := samples.std()) < 1e-3:
            continue
        if voice := re.search(PACKAGES[directory.name], name):
            key = "speech", voice[1]
        elif len(samples) > _MUSIC_SECONDS * SAMPLE_RATE and directory.name != "codec2-examples":
            key = "music", Path(name).stem
        else:
            key = "effects", Path(name).parent.name
        groups[key].append(_trim_silence(samples * np.float32(LEVEL / level)))
    return [
        Recording(audio_class, f"{directory.name}/{source}", joined)
        for (audio_class, source), parts in groups.items()
        for joined in join_utterances(parts, _CALL_SECONDS * SAMPLE_RATE, 10 * SAMPLE_RATE)
    ]


def _iter_audio_files(directory: Path) -> Iterator[tuple[str, bytes]]:
    for path in sorted(unpack_package(directory.name, directory.parent).rglob("*")):
        if path.suffix in (".ogg", ".wav") and path.is_file():
            yield str(path.relative_to(directory)), path.read_bytes()
        elif path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                names = sorted(name for name in archive.namelist() if name.endswith(".ogg"))
                yield from ((name, archive.read(name)) for name in names)


def _trim_silence(samples: Samples) -> Samples:
    """Cut leading and trailing silence, so that joined words resemble continuous speech."""
    loud_indices = np.flatnonzero(np.abs(samples - samples.mean()) > 0.02)
    return samples[max(0, loud_indices[0] - 300) : loud_indices[-1] + 600]
