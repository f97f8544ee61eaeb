"""Identifies a recording's source file by its content."""

import hashlib
from typing import Any, cast

from earmark.api.audio import Audio


def hash_audio(audio: Audio) -> str:
    """Return the SHA-256 of the content, as `Source.sha256` has it."""
    with audio.open() as file:
        return hashlib.file_digest(cast(Any, file), "sha256").hexdigest()
