"""The corpus's accuracy for Earmark, Olaf and audfprint."""

import tempfile
from pathlib import Path

from benchmarks import harness, report, score
from benchmarks.peers import Audfprint, Olaf, find_audfprint, find_olaf_or_warn

# audfprint is slow, so it gets one clip in this many.
_AUDFPRINT_STRIDE = 7


def run_benchmark(corpus: Path, index: Path) -> None:
    """$OLAF and $AUDFPRINT name the peers' programs."""
    if not (program := find_olaf_or_warn()):
        return
    library, rows = harness.list_library(corpus), harness.load_queries(corpus)
    with harness.serve_index(index) as client:
        results = client.search_batch(row["path"] for row in rows)
    answers = {"Earmark": harness.to_answers(rows, results)}
    with tempfile.TemporaryDirectory() as home:
        olaf = Olaf(program, Path(home))
        olaf.store_files(library)
        answers["Olaf"] = olaf.run_queries(rows)
        if program := find_audfprint():
            audfprint = Audfprint(program, Path(home))
            audfprint.store_files(library)
            answers["audfprint"] = audfprint.run_queries(rows[::_AUDFPRINT_STRIDE])[0]
    scores = {
        name: score.score_search(corpus, system_answers, subset=True)
        for name, system_answers in answers.items()
    }
    report.print_table(
        "Accuracy beside the peers",
        ["%", "Right position", "Wrong file", "False alarms"],
        (
            [name, row["right"], row["wrong_file"], row["false_alarm"]]
            for name, row in scores.items()
        ),
    )
