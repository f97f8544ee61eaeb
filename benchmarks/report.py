"""Prints tables, and writes them into the docs."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

# The directory whose pages are rewritten, if any.
docs_directory: Path | None = None


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, and write it between `<!-- title -->` and `<!-- end -->`."""
    lines = [headers, ["---"] * len(headers), *([*map(_format_cell, row)] for row in rows)]
    lines = [[*line, *[""] * (len(headers) - len(line))] for line in lines]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    print(f"\n{title}\n\n{table}", flush=True)
    if docs_directory is None:
        return
    pattern = re.compile(f"(?s)(<!-- {re.escape(title)} -->).*?(<!-- end -->)")
    pages = [page for page in docs_directory.glob("*.md") if pattern.search(page.read_text())]
    if not pages:
        print(f"No page in {docs_directory} has the marker <!-- {title} -->", file=sys.stderr)
    for page in pages:
        page.write_text(pattern.sub(lambda old: f"{old[1]}\n{table}\n{old[2]}", page.read_text()))


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.{4 if value > 95 else 3}g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)
