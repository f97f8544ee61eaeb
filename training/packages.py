"""Reads audio from Debian packages. The evaluation corpus is built the same way, from others."""

import subprocess
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def unpack_package(package: str, parent_directory: Path) -> Path:
    """Return the directory of `package`'s files, after downloading it if it is missing."""
    directory = parent_directory / package
    if not directory.exists():
        parent_directory.mkdir(parents=True, exist_ok=True)
        subprocess.run(["apt-get", "download", "-qq", package], cwd=parent_directory, check=True)
        deb_path = next(parent_directory.glob(f"{package}_*.deb"))
        subprocess.run(["dpkg", "-x", deb_path, directory], check=True)
        deb_path.unlink()
        for archive_path in list(directory.rglob("*.pk3")):
            with zipfile.ZipFile(archive_path) as archive:
                archive.extractall(archive_path.parent / "un")
    return directory


def join_utterances(
    utterances: Iterable[NDArray[np.float32]], min_samples: int, min_last_samples: int
) -> Iterator[NDArray[np.float32]]:
    """Concatenate 1-D `utterances` into recordings of at least `min_samples`.

    The remainder is yielded too if it has `min_last_samples`, which must be positive.
    """
    pending = []
    for utterance in utterances:
        pending.append(utterance)
        if sum(map(len, pending)) >= min_samples:
            yield np.concatenate(pending)
            pending = []
    if sum(map(len, pending)) >= min_last_samples:
        yield np.concatenate(pending)
