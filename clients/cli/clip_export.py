"""`--export-clips`: writes matches as WAV files, from their sources on this machine."""

import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from earmark.api.archive import Archive
from earmark.api.audio import Audio, as_audio, is_url, parse_path
from earmark.api.errors import InvalidInputError, NotFoundError
from earmark.api.output_files import replace_file, translate_write_errors
from earmark.api.results import Match
from earmark.api.sources import hash_audio
from earmark.clients import file_discovery
from earmark.clients.output import print_error

MARGIN_SECONDS = 2
_MAX_STEM_LENGTH = 40


class ClipExporter:
    """Checks each source once, and refuses one that has changed."""

    def __init__(self, archive: Archive, directory: Path) -> None:
        self._directory = directory
        self._open_source = functools.cache(functools.partial(open_source, archive))
        with translate_write_errors(directory):
            directory.mkdir(parents=True, exist_ok=True)

    def export_matches(self, matches: Sequence[Match]) -> bool:
        """Write each match, print the cause of each failure, and tell whether all succeeded."""
        from earmark.index.audio.excerpt import encode_excerpt

        has_failures = False
        for match in matches:
            start, end = match.start_seconds - MARGIN_SECONDS, match.end_seconds + MARGIN_SECONDS
            try:
                source = self._open_source(match.id)
                content = encode_excerpt(source, max(0, start), end, match.channel)
                with replace_file(self._directory / _create_filename(match)) as temporary:
                    temporary.write_bytes(content)
            except (InvalidInputError, NotFoundError) as error:
                print_error(match.id, f"can't export the match: {error}")
                has_failures = True
        return not has_failures


def open_source(archive: Archive, id: str) -> Audio:
    """Return the file that a recording was analysed from, if it is unchanged."""
    recording = archive.get(id)
    if not (recording.source and recording.source.location):
        if path := file_discovery.get_source_path(recording):
            return as_audio(path)
        raise NotFoundError("the recording has no stored source, and its id is no unchanged file")
    location = recording.source.location
    audio = as_audio(location if is_url(location) else parse_path(location))
    if audio.size() != recording.source.size_bytes or hash_audio(audio) != recording.source.sha256:
        raise NotFoundError(f"{location!r} has changed since it was indexed")
    return audio


def _create_filename(match: Match) -> str:
    """An id is any text, so only its safe characters are used, and a hash keeps names distinct."""
    stem = re.sub(r"\W+", "_", PurePosixPath(match.id).stem)[:_MAX_STEM_LENGTH]
    digest = hashlib.sha256(match.id.encode()).hexdigest()[:8]
    channel = f"-channel{match.channel}" if match.channel else ""
    return f"{stem}_{digest}{channel}-{match.start_seconds:.2f}-{match.end_seconds:.2f}.wav"
