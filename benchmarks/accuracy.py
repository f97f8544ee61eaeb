"""The default method's accuracy, on the corpus's clips and on generated ones."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import cases, harness, score
from benchmarks.cases import Case, Cases
from benchmarks.harness import compute_percentage, get_offset_seconds
from benchmarks.report import print_table
from benchmarks.score import Row
from earmark.api import Archive, Match, NewRecording, SearchResult
from earmark.index.features.grid import SAMPLE_RATE

_OVERLAP_CONDITIONS = ("clean", "white20", "mp3", "room")
HEADERS = (
    "Right position",
    "Worst cell",
    "Wrong file",
    "False alarms",
    "Wrong extra matches",
    "Unrelated extra matches",
)


def benchmark_corpus(corpus: Path, index: Path) -> None:
    """Score every query of the corpus."""
    rows = harness.load_queries(corpus)
    with harness.serve_index(index) as client:
        results = client.search_batch([row["path"] for row in rows])
    scores = score.score_search(corpus, harness.to_answers(rows, results))
    print_table(
        "Default method, the whole corpus, %", HEADERS, [summarise_results(corpus, rows, results)]
    )
    columns = ["speech/2s", "speech/5s", "music/2s", "music/5s"]
    conditions = dict.fromkeys(row["condition"] for row in rows)
    cells = (
        [name, *(scores["cells"][f"{name}/{column}"] for column in columns)] for name in conditions
    )
    print_table("Right position by cell, %", ["", *columns], cells)
    errors = [
        abs(get_offset_seconds(matches[0]) - row["start"])
        for row, result in zip(rows, results, strict=True)
        if row["condition"] != "speed" and (matches := _select_true_matches(row, result.matches))
    ]
    print_position_table("the corpus", errors)


def benchmark_cases(corpus: Path, index: Path) -> None:
    """Score short clips, speed changes, partial overlaps and whole recordings."""
    generator = Cases(corpus, seed=3)
    with harness.serve_index(index) as client:
        rows = [
            [
                f"{seconds} s, {condition}",
                _score_cases(
                    client, corpus, generator.generate_plain("library", seconds, condition)
                ),
                compute_percentage(
                    result.matches
                    for result in _search_cases(
                        client, list(generator.generate_plain("absent", seconds, condition))
                    )
                ),
            ]
            for seconds in (1, 0.5, 0.25)
            for condition in ("clean", "white20")
        ]
        for name, keep_pitch in ("with its pitch", False), ("at the same pitch", True):
            rows.append(
                [
                    f"5 s, speed changed {name}",
                    _score_cases(
                        client, corpus, generator.generate_speed_changes(keep_pitch=keep_pitch)
                    ),
                ]
            )
        print_table(
            f"Generated clips, {cases.CASES} a row, %", ["", "Right position", "False alarms"], rows
        )
        overlaps = [
            [name, *_score_span_ends(client, list(generator.generate_partial_overlaps(name)))]
            for name in _OVERLAP_CONDITIONS
        ]
        print_table("Partial overlaps, %", ["", "Found", "Span ends within 0.3 s"], overlaps)
        paths = harness.list_library(corpus)
        self_matches = [
            [match for match in result.matches if match.id == str(path)]
            for path, result in zip(paths, client.search_batch(paths), strict=True)
        ]
        print_table(
            "Stored recordings as queries, %",
            ["Find themselves as one match"],
            [[compute_percentage(len(matches) == 1 for matches in self_matches)]],
        )


def benchmark_shows(corpus: Path, _: Path) -> None:
    """Score the search for a jingle that occurs three times in one file."""
    generator, rows = Cases(corpus, seed=5), list[list[object]]()
    for arrangement in "apart", "back to back", "each degraded":
        jingles, shows, starts = zip(*generator.generate_shows(arrangement), strict=True)
        with tempfile.TemporaryDirectory() as index, harness.serve_index(Path(index)) as client:
            client.add_many(
                NewRecording.of(show, id=str(show_index), sample_rate=SAMPLE_RATE)
                for show_index, show in enumerate(shows)
            )
            rows.append([arrangement])
            for condition in "clean", "white10":
                clips = [generator.degrade(condition, jingle) for jingle in jingles]
                results = client.search_batch(clips, sample_rate=SAMPLE_RATE, top_k=100)
                detections = [
                    [
                        any(
                            match.id == str(show_index)
                            and abs(get_offset_seconds(match) - start_seconds) < 0.1
                            for match in result.matches
                        )
                        for start_seconds in starts[show_index]
                    ]
                    for show_index, result in enumerate(results)
                ]
                rows[-1] += [
                    compute_percentage(np.ravel(detections[parity::2])) for parity in (0, 1)
                ]
    headers = [
        "Occurrences",
        *(
            f"{audio_class}, {clip}"
            for clip in ("clean", "10 dB")
            for audio_class in ("Speech", "Music")
        ),
    ]
    print_table("Three occurrences in one file: found, %", headers, rows)


def print_position_table(title: str, errors: Sequence[float]) -> None:
    """Print the distribution of `errors`, which are in seconds."""
    row = [
        len(errors),
        compute_percentage(error <= 0.02 for error in errors),
        *1000 * np.percentile(errors, [50, 95]),
    ]
    print_table(
        f"Position error, {title}", ["Matches", "Within 20 ms, %", "Median, ms", "p95, ms"], [row]
    )


def summarise_results(
    corpus: Path, rows: Sequence[Row], results: Sequence[SearchResult]
) -> list[float]:
    """Return a percentage for each of `HEADERS`. Extra matches are those after the best."""
    scores = score.score_search(corpus, harness.to_answers(rows, results))
    extra_matches = [
        (row, match)
        for row, result in zip(rows, results, strict=True)
        for match in result.matches[1:]
        if not _contains_clip(corpus, row, match)
    ]
    unrelated_count = sum(not _contains_span(corpus, *pair) for pair in extra_matches)
    present_count = sum(row["folder"] == "library" for row in rows)
    worst_cell = min(scores["cells"].values())
    return [
        scores["right"],
        worst_cell,
        scores["wrong_file"],
        scores["false_alarm"],
        100 * len(extra_matches) / present_count,
        100 * unrelated_count / present_count,
    ]


def _contains_clip(corpus: Path, truth: Row, match: Match) -> bool:
    return score.contains_clip(
        corpus, truth, {"file": match.id, "start": get_offset_seconds(match)}
    )


def _contains_span(corpus: Path, truth: Row, match: Match) -> bool:
    """Apply `score.contains_clip` to the matched span alone."""
    seconds = match.query_end_seconds - match.query_start_seconds
    span = truth | {"start": truth["start"] + match.query_start_seconds, "seconds": seconds}
    return score.contains_clip(corpus, span, {"file": match.id, "start": match.start_seconds})


def _select_true_matches(
    truth: Row, matches: Iterable[Match], lead_seconds: float = 0
) -> list[Match]:
    return [
        match
        for match in matches
        if Path(match.id).name == truth["file"]
        and abs(get_offset_seconds(match) + lead_seconds - truth["start"])
        <= score.TOLERANCE_SECONDS
    ]


def _search_cases(archive: Archive, clips: Sequence[Case]) -> list[SearchResult]:
    return archive.search_batch([case.samples for case in clips], sample_rate=SAMPLE_RATE)


def _score_cases(archive: Archive, corpus: Path, generated: Iterator[Case]) -> float:
    clips = list(generated)
    pairs = zip(clips, _search_cases(archive, clips), strict=True)
    return compute_percentage(
        result.matches and _contains_clip(corpus, case.truth, result.matches[0])
        for case, result in pairs
    )


def _score_span_ends(archive: Archive, clips: Sequence[Case]) -> list[float]:
    """Return the percentages of clips found, and of span ends that are right.

    An end is right within 0.3 s in both query and recording. A missed clip has two wrong ends.
    """
    detections, right_ends = [], []
    for case, result in zip(clips, _search_cases(archive, clips), strict=True):
        start, seconds = case.truth["start"], case.truth["seconds"]
        matches = _select_true_matches(case.truth, result.matches, case.lead_seconds)
        detections.append(bool(matches))
        expected = np.add.outer([0, seconds], [start, case.lead_seconds])
        for best in matches[:1]:
            ends = [
                [best.start_seconds, best.query_start_seconds],
                [best.end_seconds, best.query_end_seconds],
            ]
            right_ends += [error <= 0.3 for error in np.abs(ends - expected).max(1)]
    return [compute_percentage(detections), 100 * sum(right_ends) / (2 * len(clips))]
