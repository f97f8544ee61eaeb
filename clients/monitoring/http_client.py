"""HTTP requests to stations. `requests` opens only http and https URLs, also on a redirect."""

import contextlib
import http.client
import threading
from collections.abc import Iterator, Mapping
from typing import Any, cast

import requests
import urllib3
from requests.adapters import HTTPAdapter

from earmark.api import __version__
from earmark.clients.monitoring.blocks import StreamError

TIMEOUT_SECONDS = 10
_READ_BYTES = 1 << 16


class _IcyResponse(http.client.HTTPResponse):
    """Also accepts `ICY 200 OK`, the status line of SHOUTcast 1."""

    def _read_status(self) -> tuple[str, int, str]:
        if self.fp.peek(8).startswith(b"ICY 200"):
            self.fp.readline(_READ_BYTES)
            return "HTTP/1.0", 200, "OK"
        return cast(tuple[str, int, str], cast(Any, super())._read_status())


class _IcyConnection(urllib3.connection.HTTPConnection):
    response_class = _IcyResponse


class _IcyPool(urllib3.HTTPConnectionPool):
    ConnectionCls = _IcyConnection


def describe_request_error(error: BaseException) -> str:
    """Describe the root cause. Its wrappers quote the URL, which may hold a secret."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return getattr(error, "strerror", None) or type(error).__name__


@contextlib.contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (requests.ReadTimeout, urllib3.exceptions.ReadTimeoutError):
        raise StreamError("stalled", f"no data for {TIMEOUT_SECONDS} s") from None
    except requests.exceptions.InvalidSchema:
        raise StreamError("undecodable", "the station names a URL that isn't HTTP") from None
    except (requests.RequestException, urllib3.exceptions.HTTPError, ValueError) as error:
        raise StreamError("disconnected", describe_request_error(error)) from None


class HttpClient:
    """One station's session. Its failures are `StreamError`s."""

    def __init__(self, stop_event: threading.Event) -> None:
        self._stop_event = stop_event
        self._response: requests.Response | None = None
        self._session, adapter = requests.Session(), HTTPAdapter()
        pools = adapter.poolmanager
        pools.pool_classes_by_scheme = {**pools.pool_classes_by_scheme, "http": _IcyPool}
        self._session.mount("http://", adapter)
        self._session.headers["User-Agent"] = f"earmark/{__version__}"

    def open(self, url: str, headers: Mapping[str, str] | None = None) -> requests.Response:
        """Send a GET request, and return a successful response, which the caller must close."""
        with _translate_errors():
            response = self._session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)
        if not response.ok:
            response.close()
            raise StreamError("disconnected", f"HTTP {response.status_code}")
        self._response = response
        return response

    def iter_body(self, response: requests.Response) -> Iterator[bytes]:
        """Yield the body as it arrives, until it ends or the monitor stops."""
        with _translate_errors():
            while not self._stop_event.is_set():
                if not (chunk := response.raw.read1(_READ_BYTES, decode_content=True)):
                    return
                yield chunk

    def interrupt(self) -> None:
        """End a read that is blocked on another thread."""
        if self._response is not None:
            with contextlib.suppress(OSError, RuntimeError, ValueError):  # It is closed already.
                self._response.raw.shutdown()

    def close(self) -> None:
        """Close the pooled connections."""
        self._session.close()


def join_chunks(chunks: Iterator[bytes], max_bytes: int) -> bytes:
    """Read a whole body of at most `max_bytes`."""
    content = bytearray()
    for chunk in chunks:
        content += chunk
        if len(content) > max_bytes:
            raise StreamError("undecodable", f"a playlist or segment is over {max_bytes} bytes")
    return bytes(content)
