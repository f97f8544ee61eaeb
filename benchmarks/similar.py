"""Sounds-like retrieval: how often the first neighbour has the query's voice and audio class."""

from pathlib import Path

from benchmarks import harness
from benchmarks.report import print_table


def run_benchmark(corpus: Path, index: Path) -> None:
    """Query with recordings that are not in the library, whole and as clips."""
    absent = sorted((corpus / "absent").iterdir())
    clips = harness.load_queries(corpus, folder="absent", condition="clean", seconds=5)
    queries = {
        "Whole recordings": [(path, path.name) for path in absent],
        "5 s clips": [(row["path"], row["file"]) for row in clips],
    }
    rows = []
    with harness.serve_index(index) as client:
        for title, paths_and_names in queries.items():
            pairs = [
                (
                    parse_file_name(name),
                    parse_file_name(Path(client.similar(path).neighbours[0].id).name),
                )
                for path, name in paths_and_names
            ]
            same_voice_flags = (
                expected == actual for expected, actual in pairs if expected[0] == "speech"
            )
            rows.append(
                [
                    title,
                    harness.compute_percentage(same_voice_flags),
                    harness.compute_percentage(
                        expected[0] == actual[0] for expected, actual in pairs
                    ),
                ]
            )
    print_table(
        "Sounds-like: the first neighbour, %", ["Query", "Same voice", "Same audio class"], rows
    )


def parse_file_name(name: str) -> tuple[str, str]:
    """Return a corpus file's audio class and source. One speaker's two languages are one source."""
    audio_class, source, _ = name.split("_")
    return audio_class, "allison" if source.startswith("allison") else source
