"""The accuracy of an index of format 1, which keeps its own embedding network."""

import tempfile
from pathlib import Path

import torch

from benchmarks import accuracy, harness, report
from earmark.index.store.directory import Store
from training.config import FORMAT_1_MODEL


def run_benchmark(corpus: Path, _: Path) -> None:
    """Score the corpus, and then the real set beside it, whose library includes the corpus's."""
    rows, real_set = harness.load_queries(corpus), corpus.with_name("real")
    with tempfile.TemporaryDirectory() as directory:
        index = Path(directory)
        Store(index, torch.device("cpu"), create=True, model=FORMAT_1_MODEL.read_bytes()).close()
        harness.run_earmark("add", corpus / "library", "--index", index)
        with harness.serve_index(index) as client:
            cells = accuracy.summarise_results(
                corpus, rows, client.search_batch(row["path"] for row in rows)
            )
            if real_set.exists():
                for path in (real_set / "library").iterdir():
                    if not path.is_symlink():
                        client.add(path)
                cells.append(
                    harness.score_search(client, real_set, harness.load_queries(real_set))["right"]
                )
    report.print_table("Format 1, %", [*accuracy.HEADERS, "Real set: right position"], [cells])
