"""Accuracy on real re-recordings, beside the peers. `make_real` builds the set."""

import dataclasses
import functools
import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import harness, peers, report, score
from benchmarks.score import Row
from earmark.api import SearchResult, limits

MIN_CONFIDENCES = 0.01, 0.1, 0.3, 0.5, 0.9
_TUNED_AUDFPRINT_FLAGS = "--density", "100", "--fanout", "8"
_TUNED_AUDFPRINT_MIN_VOTES = 20, 35


def run_benchmark(corpus: Path, _: Path) -> None:
    """Score the set in the directory `real` beside `corpus`. It has a separate index."""
    real_set = corpus.with_name("real")
    if not (real_set / "queries.jsonl").exists():
        print(f"\nNo real set: run `python -m benchmarks.make_real CLONES {corpus} {real_set}`")
        return
    rows = harness.load_queries(real_set)
    paths = [row["path"] for row in rows]
    with tempfile.TemporaryDirectory() as index:
        harness.run_earmark("add", real_set / "library", "--index", index)
        with harness.serve_index(index) as client:
            default_results = client.search_batch(paths)
            low_threshold_results = client.search_batch(
                paths, min_confidence=min(MIN_CONFIDENCES), top_k=limits.MAX_TOP_K
            )
    systems = {"Earmark": harness.to_answers(rows, default_results), **dict(query_peers(real_set))}
    _report_scores("Real set", "", real_set, systems)
    curve = {
        str(threshold): harness.to_answers(
            rows, [_filter_matches(result, threshold) for result in low_threshold_results]
        )
        for threshold in MIN_CONFIDENCES
    }
    _report_scores("Real set, by confidence", "`min_confidence`", real_set, curve)


def query_peers(real_set: Path) -> Iterator[tuple[str, list[Row]]]:
    """Yield the name and the answers of each peer that is installed or has cached answers."""
    olaf, audfprint = peers.find_olaf(), peers.find_audfprint()
    if answers := _load_or_query("olaf", real_set, olaf, _query_olaf):
        yield "Olaf", answers
    if answers := _load_or_query("audfprint", real_set, audfprint, _query_audfprint):
        yield "audfprint", answers
    query_tuned = functools.partial(_query_audfprint, flags=_TUNED_AUDFPRINT_FLAGS)
    cache_name = " ".join(["audfprint", *_TUNED_AUDFPRINT_FLAGS])
    if answers := _load_or_query(cache_name, real_set, audfprint, query_tuned):
        for min_votes in _TUNED_AUDFPRINT_MIN_VOTES:
            yield (
                f"audfprint, tuned, {min_votes} votes",
                [row if row["votes"] >= min_votes else row | {"file": None} for row in answers],
            )


def _load_or_query(
    cache_name: str,
    real_set: Path,
    program: Path | None,
    query: Callable[[Path, Path, Path], list[Row]],
) -> list[Row]:
    """Return a peer's answers from $BENCHMARK_CACHE, or else `query(program, home, real_set)`.

    The cache key covers the set's ground truth and its library's file names.
    """
    digest = hashlib.sha256((real_set / "queries.jsonl").read_bytes())
    digest.update("\n".join(path.name for path in harness.list_library(real_set)).encode())
    with harness.open_cached_directory(f"real {digest.hexdigest()[:12]} {cache_name}.jsonl") as (
        cache,
        is_new,
    ):
        if not is_new:
            return score.read_lines(cache)
        if not program:
            print(f"\nNo answers from {cache_name}: its program is not installed")
            return []
        with tempfile.TemporaryDirectory() as home:
            answers = query(program, Path(home), real_set)
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text("".join(json.dumps(row, default=str) + "\n" for row in answers))
        return answers


def _query_olaf(program: Path, home: Path, real_set: Path) -> list[Row]:
    olaf = peers.Olaf(program, home)
    olaf.store_files(harness.list_library(real_set))
    return olaf.run_queries(harness.load_queries(real_set))


def _query_audfprint(
    program: Path, home: Path, real_set: Path, flags: Sequence[str] = ()
) -> list[Row]:
    audfprint = peers.Audfprint(program, home, flags)
    audfprint.store_files(harness.list_library(real_set))
    return audfprint.run_queries(harness.load_queries(real_set))[0]


def _filter_matches(result: SearchResult, min_confidence: float) -> SearchResult:
    matches = [match for match in result.matches if match.confidence >= min_confidence]
    return dataclasses.replace(result, matches=matches)


def _report_scores(
    title: str, first_header: str, real_set: Path, answers_by_name: dict[str, list[Row]]
) -> None:
    """Print a row for each name. Its answers are in the order of the set's queries."""
    rows = harness.load_queries(real_set)
    conditions = list(dict.fromkeys(row["condition"] for row in rows))
    absent_count = sum(row["folder"] == "absent" for row in rows)

    def compute_cells(answers: list[Row]) -> list[object]:
        overall = score.score_search(real_set, answers)
        subsets = (
            [answer for row, answer in zip(rows, answers, strict=True) if row["condition"] == name]
            for name in conditions
        )
        return [
            overall["right"],
            *(score.score_search(real_set, subset, subset=True)["right"] for subset in subsets),
            overall["wrong_file"],
            round(overall["false_alarm"] * absent_count / 100),
        ]

    headers = [first_header, "Right position, %", *conditions, "Wrong file, %"]
    headers.append(f"False alarms, of {absent_count} clips")
    lines = ([name, *compute_cells(answers)] for name, answers in answers_by_name.items())
    report.print_table(title, headers, lines)
