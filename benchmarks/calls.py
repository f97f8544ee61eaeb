"""A call centre: which of 100,000 calls contain a disclaimer, and filtered searches."""

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import harness, make_corpus
from benchmarks.cases import Cases
from benchmarks.harness import compute_percentage
from benchmarks.report import print_table
from benchmarks.synthetic import Synthesiser, normalise_level, to_pcm
from earmark.api import Archive, Filter, NewRecording
from earmark.index.features.grid import SAMPLE_RATE

CALL_COUNT = 100_000
_DISCLAIMER_FRACTION = 0.8
_VARIANT_COUNT = 3000


def run_benchmark(corpus: Path, _: Path) -> None:
    """Score and time `search_all`, and time searches with each type of filter."""
    generator = Cases(corpus, seed=6)
    rng, synthesiser = generator.rng, Synthesiser(corpus / "library", generator.rng)
    disclaimer = normalise_level(generator.cut_excerpt("absent", 0, 5).samples)
    has_disclaimer = rng.random(CALL_COUNT) < _DISCLAIMER_FRACTION

    def generate_calls() -> Iterator[NewRecording]:
        conditions = rng.choice(make_corpus.CONDITIONS, _VARIANT_COUNT)
        variants = [generator.degrade(condition, disclaimer) for condition in conditions]
        distractors = [
            generator.degrade(condition, synthesiser.generate_speech(5)) for condition in conditions
        ]
        for call_index, is_positive in enumerate(has_disclaimer):
            variant_index = int(rng.integers(_VARIANT_COUNT))
            before, after = (synthesiser.generate_speech(rng.uniform(0.2, 2.5)) for _ in range(2))
            middle = (
                variants[variant_index]
                if is_positive
                else synthesiser.generate_speech(5)
                if call_index % 7
                else distractors[variant_index]
            )
            samples = to_pcm(np.concatenate([before, middle, after]))
            labels = {"agent": str(call_index % 500), "site": str(call_index % 2)}
            yield NewRecording.of(
                samples, id=str(call_index), labels=labels, sample_rate=SAMPLE_RATE
            )

    with harness.open_cached_directory("calls") as (index, is_new):
        if is_new:
            harness.fill_index(index, generate_calls())
        with harness.serve_index(index) as client:
            rows = []
            for lacking in False, True:
                start_time = time.perf_counter()
                findings = client.search_all(disclaimer, sample_rate=SAMPLE_RATE, lacking=lacking)
                is_listed = np.zeros(CALL_COUNT, bool)
                is_listed[[int(finding.id) for finding in findings]] = True
                is_right = is_listed == (has_disclaimer != lacking)
                seconds = time.perf_counter() - start_time
                row_name = "Calls without it" if lacking else "Calls with it"
                rows.append(
                    [
                        row_name,
                        compute_percentage(is_right[has_disclaimer]),
                        compute_percentage(is_right[~has_disclaimer]),
                        seconds,
                    ]
                )
            headers = "Requested", "Right, % of calls with it", "Right, % of the others", "Seconds"
            print_table(f"Search-all of {CALL_COUNT:,} calls", headers, rows)
            filters = {
                "None": Filter(),
                "One id": Filter(ids=["7"]),
                "A label on 200 calls": Filter(labels={"agent": "7"}),
                "A label on half": Filter(labels={"site": "1"}),
            }
            timing_rows = [
                [name, *_time_filtered_searches(client, synthesiser, filter)]
                for name, filter in filters.items()
            ]
            print_table(
                "Filtered search of the calls, ms", ["Filter", "First", "Then, median"], timing_rows
            )


def _time_filtered_searches(
    archive: Archive, synthesiser: Synthesiser, filter: Filter
) -> list[float]:
    """Return the milliseconds of the first search, and the median of 30."""
    times = harness.measure_milliseconds(
        lambda clip: archive.search(clip, sample_rate=SAMPLE_RATE, filter=filter),
        [synthesiser.generate_speech(5) for _ in range(30)],
        warm=False,
    )
    return [times[0], float(np.median(times))]
