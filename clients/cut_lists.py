"""Writes the spans of duplicate groups as edit decision lists and as FFmpeg chapters."""

import hashlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from earmark.api.output_files import replace_file, translate_write_errors
from earmark.api.results import DuplicateGroup

# A span over this fraction of its recording is a copy of the recording, and isn't cut from it.
_MAX_CUT_FRACTION = 0.9
# The precision of a span's ends. A shorter chapter is merged into its neighbour.
_MIN_CHAPTER_SECONDS = 0.45
_MAX_STEM_BYTES = 200
_EDL_CUT_ACTION = 0


class Chapter(NamedTuple):
    """A part of a recording. `group_number` counts from 1, and is 0 for unshared audio."""

    start_seconds: float
    end_seconds: float
    group_number: int


def build_chapters(
    groups: Sequence[DuplicateGroup], get_duration_seconds: Callable[[str], float]
) -> dict[str, list[Chapter]]:
    """Partition each recording that has audio to cut. Where groups overlap, the first is used."""
    spans = defaultdict[str, list[Chapter]](list)
    for group_number, group in enumerate(groups, 1):
        for segment in group.segments:
            span = Chapter(segment.start_seconds, segment.end_seconds, group_number)
            spans[segment.id].append(span)
    partitions = {id: _partition_recording(spans[id], get_duration_seconds(id)) for id in spans}
    return {
        id: chapters
        for id, chapters in partitions.items()
        if any(chapter.group_number for chapter in chapters)
    }


def write_edls(chapters: Mapping[str, Sequence[Chapter]], directory: Path) -> None:
    """Write one `.edl` file for each id, in the format of MPlayer and Kodi: start, end, action."""
    texts = {
        id: "".join(
            f"{start_seconds:.3f}\t{end_seconds:.3f}\t{_EDL_CUT_ACTION}\n"
            for start_seconds, end_seconds, group_number in recording_chapters
            if group_number
        )
        for id, recording_chapters in chapters.items()
    }
    _write_files(texts, directory, ".edl")


def write_ffmetadata(chapters: Mapping[str, Sequence[Chapter]], directory: Path) -> None:
    """Write one `.ffmetadata` file for each id, whose chapters cover the whole recording."""
    # Text follows the id, since FFmpeg joins a line that ends in an escaped backslash to the next.
    texts = {
        id: f";FFMETADATA1\ncomment={_escape_ffmetadata(id)} (Earmark id)\n"
        + "".join(map(_format_chapter, recording_chapters))
        for id, recording_chapters in chapters.items()
    }
    _write_files(texts, directory, ".ffmetadata")


def _partition_recording(spans: Sequence[Chapter], duration_seconds: float) -> list[Chapter]:
    max_seconds = _MAX_CUT_FRACTION * duration_seconds
    spans = [span for span in spans if span.end_seconds - span.start_seconds <= max_seconds]
    boundaries = [0.0]
    for seconds in sorted(seconds for span in spans for seconds in span[:2]):
        if min(seconds - boundaries[-1], duration_seconds - seconds) >= _MIN_CHAPTER_SECONDS:
            boundaries.append(seconds)
    chapters = list[Chapter]()
    for start_seconds, end_seconds in itertools.pairwise([*boundaries, duration_seconds]):
        middle_seconds = (start_seconds + end_seconds) / 2
        covering = (
            span for span in spans if span.start_seconds <= middle_seconds < span.end_seconds
        )
        group_number = next((span.group_number for span in covering), 0)
        if chapters and chapters[-1].group_number == group_number:
            chapters[-1] = chapters[-1]._replace(end_seconds=end_seconds)
        else:
            chapters.append(Chapter(start_seconds, end_seconds, group_number))
    return chapters


def _format_chapter(chapter: Chapter) -> str:
    title = f"Group {chapter.group_number}" if chapter.group_number else "Content"
    start_ms, end_ms = round(1000 * chapter.start_seconds), round(1000 * chapter.end_seconds)
    return f"[CHAPTER]\nTIMEBASE=1/1000\nSTART={start_ms}\nEND={end_ms}\ntitle={title}\n"


def _escape_ffmetadata(value: str) -> str:
    return re.sub(r"[=;#\\\r\n]", r"\\\g<0>", value)


def _write_files(texts: Mapping[str, str], directory: Path, suffix: str) -> None:
    with translate_write_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
    for id, stem in _build_file_stems(texts).items():
        with replace_file(directory / f"{stem}{suffix}") as temporary:
            temporary.write_text(texts[id], encoding="utf-8", newline="")


def _build_file_stems(ids: Collection[str]) -> dict[str, str]:
    """Return each id's file stem, which players match. A hash follows one that isn't unique."""
    stems = {}
    for id in ids:
        stem = re.sub(r'[\x00-\x1f<>:"\\|?*]|^[.-]|^$', "_", PurePosixPath(id).stem)
        stems[id] = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    counts = Counter(stem.casefold() for stem in stems.values())
    return {
        id: stem
        if counts[stem.casefold()] == 1
        else f"{stem}-{hashlib.sha256(id.encode()).hexdigest()[:12]}"
        for id, stem in stems.items()
    }
