"""Reads CSV files as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

from earmark.api.errors import InvalidInputError

_FILE_OR_URL = re.compile(r".*\.\w{2,5}|\w+://\S+")


def read_text_file(path: Path) -> str:
    """Return the text of a UTF-8 file, without a byte order mark."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"can't read {str(path)!r}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidInputError(f"{str(path)!r} isn't UTF-8: save it as CSV UTF-8") from None


def split_lines(text: str) -> list[str]:
    """Split at CR, LF and CRLF only, unlike `str.splitlines`, and keep the line endings."""
    return io.StringIO(text, newline="").readlines()


def read_csv_rows(
    text: str, required_column: str, is_location: Callable[[str], bool] = lambda _: False
) -> Iterator[tuple[int, dict[str, str] | InvalidInputError]]:
    """Yield each non-empty row's line number, with its stripped cells by heading, or its error.

    The header is the first line that has `required_column`, in any case, and shows the delimiter.
    That column holds file names or URLs, by which rows inside an unclosed quote are recognised.
    `is_location` may recognise those that have neither an extension nor a scheme.
    """
    lines = split_lines(text)
    header_index, delimiter = _find_header(lines, required_column)
    headings, line_index = _parse_record(lines, header_index, delimiter)
    counts = Counter(filter(None, headings))
    if duplicates := [heading for heading, count in counts.items() if count > 1]:
        raise InvalidInputError(f"there are two columns for {duplicates[0]!r}")
    lowercase_headings = [heading.lower() for heading in headings]
    if required_column not in lowercase_headings:
        raise InvalidInputError(f"the header on line {header_index + 1} has a stray quote")
    location_index = lowercase_headings.index(required_column)

    def is_row(line: str) -> bool:
        cells = (cell.strip('" \t\r\n') for cell in line.split(delimiter)[location_index:])
        return bool(
            (cell := next(cells, "")) and (_FILE_OR_URL.fullmatch(cell) or is_location(cell))
        )

    while line_index < len(lines):
        line_number = line_index + 1
        try:
            cells, end_index = _parse_record(lines, line_index, delimiter)
            if end_index > line_number and sum(map(is_row, lines[line_index:end_index])) > 1:
                raise InvalidInputError(
                    f"a quote opens here and closes on line {end_index}, enclosing other rows:"
                    ' write a literal quote as "" inside a quoted cell'
                )
        except InvalidInputError as error:
            yield line_number, error
            line_index += 1
            continue
        line_index = end_index
        row = {heading: cell for heading, cell in zip(headings, cells, strict=False) if heading}
        if sum(map(bool, row.values())) < sum(map(bool, cells)):
            yield line_number, InvalidInputError("a cell has no column heading")
        elif any(cells) and cells != headings:
            yield line_number, row


def _find_header(lines: list[str], required_column: str) -> tuple[int, str]:
    """Return the index of the header line, and the delimiter."""
    heading = rf'[^\S\t]*+(?:" *+)?{re.escape(required_column)}(?: *+")?[^\S\t]*+'
    pattern = re.compile(rf"(?:^|([,;\t|])){heading}(?:([,;\t|])|$)", re.IGNORECASE)
    for index, line in enumerate(lines):
        if match := pattern.search(line.strip()):
            return index, match[1] or match[2] or ","
    raise InvalidInputError(f"there is no header row with a `{required_column}` column")


def _parse_record(lines: list[str], start_index: int, delimiter: str) -> tuple[list[str], int]:
    """Return the cells of the record at `start_index`, and the index of the line after it."""
    remaining_lines = map(lines.__getitem__, range(start_index, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return [cell.strip() for cell in next(reader)], start_index + reader.line_num
    except csv.Error as error:
        raise InvalidInputError(
            f"the row can't be read, to line {start_index + reader.line_num}: {error}"
        ) from None
