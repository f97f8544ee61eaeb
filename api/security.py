"""Security checks that the client and the server share."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Literal

from earmark.api.errors import InvalidInputError

Role = Literal["read", "write", "admin"]  # Each permits what the earlier ones do.
type File = str | os.PathLike[str]


def is_loopback(host: str) -> bool:
    """Tell whether `host` is `localhost` or a loopback address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def check_token(token: str, source: str) -> None:
    """Check a token's format. The error names its `source`, and never contains the token."""
    if not re.fullmatch(r"[!-~]{16,1024}", token):
        raise InvalidInputError(f"{source} must be 16 to 1,024 ASCII characters, with no spaces")


def read_pem(path: File | None, label: str) -> bytes | None:
    """Return a file that holds a PEM block whose label ends in `label`."""
    if path is None:
        return None
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"can't read {os.fspath(path)!r}: {error.strerror}") from None
    if f"{label}-----".encode() not in content or b"ENCRYPTED" in content:
        raise InvalidInputError(f"{os.fspath(path)!r} holds no unencrypted PEM {label.lower()}")
    return content
