"""Indexes the corpus's library and writes the tables of docs/benchmarks.md."""

import argparse
from pathlib import Path

from benchmarks import (
    accuracy,
    calls,
    clustering,
    crashes,
    duplicates,
    format_1,
    growth,
    harness,
    http_interface,
    long_audio,
    mean_shift,
    peer_accuracy,
    peer_speed,
    prune,
    radio,
    real,
    report,
    scale,
    shards,
    similar,
    single_search,
    soak,
    speed,
    stations,
    two_stage,
)

PARTS = {
    "corpus": accuracy.benchmark_corpus,
    "cases": accuracy.benchmark_cases,
    "shows": accuracy.benchmark_shows,
    "peers": peer_accuracy.run_benchmark,
    "peer-speed": peer_speed.run_benchmark,
    "real": real.run_benchmark,
    "format-1": format_1.run_benchmark,
    "single": single_search.run_benchmark,
    "scale": scale.run_benchmark,
    "growth": growth.run_benchmark,
    "long": long_audio.run_benchmark,
    "speed": speed.run_benchmark,
    "http": http_interface.run_benchmark,
    "prune": prune.run_benchmark,
    "two-stage": two_stage.run_benchmark,
    "similar": similar.run_benchmark,
    "clustering": clustering.run_benchmark,
    "mean-shift": mean_shift.run_benchmark,
    "calls": calls.run_benchmark,
    "radio": radio.benchmark_logger_file,
    "live": radio.benchmark_live_streams,
    "stations": stations.benchmark_faults,
    "stations-load": stations.benchmark_load,
    "duplicates": duplicates.run_benchmark,
    "crashes": crashes.run_benchmark,
    "shards": shards.run_benchmark,
    "soak": soak.run_benchmark,
}


def main() -> None:
    """Run the selected parts. Each takes the corpus and the index of its library."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("corpus", type=Path, help="the output directory of make_corpus")
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--docs", type=Path, help="rewrite the tables in this directory")
    arguments = parser.parse_intermixed_args()
    report.docs_directory = arguments.docs
    if unknown_parts := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown_parts)}")
    corpus = arguments.corpus.absolute()
    with harness.open_cached_directory("library") as (index, _):
        harness.run_earmark("add", corpus / "library", "--index", index)
        for part in arguments.parts or PARTS:
            PARTS[part](corpus, index)


if __name__ == "__main__":
    main()
