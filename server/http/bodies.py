"""Reads audio from a request's body: the body itself, or each file of a multipart form."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from earmark.api.audio import Audio
from earmark.api.errors import InvalidInputError
from earmark.server.http.exchange import Exchange
from earmark.server.http.parameters import AudioParameters
from earmark.server.uploads import check_upload_size


def iter_audio(exchange: Exchange, parameters: AudioParameters, max_count: int) -> Iterator[Audio]:
    """Yield each file of the request, up to `max_count`, as it arrives."""
    media_type, options = parse_options_header(exchange.headers.get("content-type"))
    pcm = parameters.get_pcm_format()
    if media_type != b"multipart/form-data":
        check_upload_size(int(exchange.headers.get("content-length", 0)))
        if content := exchange.uploads.store_chunks(exchange.iter_body()):
            yield Audio(content, parameters.filename, pcm)
        return
    chunks = _iter_part_chunks(exchange.iter_body(), options.get(b"boundary", b""))
    for (number, filename), part in itertools.groupby(chunks, lambda chunk: chunk[0]):
        if number > max_count:
            raise InvalidInputError(f"the request has more than {max_count} file(s)")
        yield Audio(exchange.uploads.store_chunks(data for _, data in part), filename, pcm)


def read_audio(exchange: Exchange, parameters: AudioParameters) -> Audio:
    """Return the request's one file."""
    if files := [*iter_audio(exchange, parameters, 1)]:
        return files[0]
    raise InvalidInputError("the request's body is empty: send the audio as the body or as a file")


def _iter_part_chunks(
    body: Iterator[bytes], boundary: bytes
) -> Iterator[tuple[tuple[int, str], bytes]]:
    """Yield the data of a multipart body, each chunk after its part's number and filename."""
    chunks, headers = deque[tuple[tuple[int, str], bytes]](), list[list[bytes]]()
    part, is_complete = (0, ""), False

    def start_part() -> None:
        nonlocal part
        disposition = {name.lower(): value for name, value in headers}.get(b"content-disposition")
        filename = parse_options_header(disposition)[1].get(b"filename")
        if filename is None:
            raise InvalidInputError("every part must be a file: options go in the query string")
        part = part[0] + 1, filename.decode(errors="backslashreplace")
        chunks.append((part, b""))
        headers.clear()

    def extend_header(index: int, data: bytes, start: int, end: int) -> None:
        headers[-1][index] += data[start:end]

    def end_body() -> None:
        nonlocal is_complete
        is_complete = True

    callbacks: Any = {
        "on_header_begin": lambda: headers.append([b"", b""]),
        "on_header_field": lambda *data: extend_header(0, *data),
        "on_header_value": lambda *data: extend_header(1, *data),
        "on_headers_finished": start_part,
        "on_part_data": lambda data, start, end: chunks.append((part, data[start:end])),
        "on_end": end_body,
    }
    try:
        parser = MultipartParser(boundary, callbacks)
        for data in body:
            parser.write(data)
            while chunks:
                yield chunks.popleft()
    except FormParserError as error:
        raise InvalidInputError(f"the multipart body is invalid: {error}") from None
    if not is_complete:
        raise InvalidInputError("the multipart body ends before its last boundary")
