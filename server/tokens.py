"""Bearer tokens: their roles and collections, and the files that list them."""

import contextlib
import dataclasses
import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from filelock import FileLock

from earmark.api import checks
from earmark.api.errors import AlreadyExistsError, InvalidInputError, NotFoundError
from earmark.api.output_files import replace_file, translate_write_errors
from earmark.api.security import Role, check_token

_MAX_NAME_BYTES = 256


@dataclass(frozen=True)
class Token:
    """What a token permits. Only its hash is stored, so a look-up's time reveals nothing."""

    name: str
    role: Role
    collections: Sequence[str] | None  # None permits every collection.
    sha256: str

    def __post_init__(self) -> None:
        checks.check_text("a token's name", self.name, _MAX_NAME_BYTES)
        if not self.name:
            raise InvalidInputError("a token's name is empty")
        checks.check_choice("role", self.role, get_args(Role))
        checks.check_not_single("collections", self.collections)
        for collection in self.collections or ():
            checks.check_collection(collection)
        if not re.fullmatch("[0-9a-f]{64}", self.sha256):
            raise InvalidInputError("sha256 must be 64 lower-case hexadecimal digits")

    def has_role(self, role: Role) -> bool:
        """Tell whether the token has `role` or a higher one."""
        return get_args(Role).index(self.role) >= get_args(Role).index(role)


def hash_secret(secret: str) -> str:
    """Return the SHA-256 of a token's text. Tokens are random, so they need no slower hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def read_tokens(path: Path | None) -> list[str]:
    """Read a file with the text of one token on each line."""
    if path is None:
        return []
    lines = _read_lines(path)
    for line_number, secret in lines.items():
        check_token(secret, f"line {line_number} of {str(path)!r}")
    if not lines:  # An empty secret must not leave the server open.
        raise InvalidInputError(f"{str(path)!r} holds no token")
    return [*lines.values()]


def read_hashed_tokens(path: Path) -> list[Token]:
    """Read a file with one `Token` on each line, as JSON."""
    tokens = []
    for line_number, line in _read_lines(path).items():
        try:
            tokens.append(Token(**json.loads(line)))
        except (ValueError, TypeError):  # The cause could quote a token.
            raise InvalidInputError(
                f"line {line_number} of {str(path)!r} isn't one that `earmark tokens create` writes"
            ) from None
    return tokens


def create_token(path: Path, name: str, role: Role, collections: Sequence[str] | None) -> str:
    """Add a token to a file of hashed tokens, and return its text."""
    secret = f"emk_{secrets.token_urlsafe(32)}"
    with _edit_tokens(path) as tokens:
        if any(token.name == name for token in tokens):
            raise AlreadyExistsError(f"a token is named {name!r}: revoke it, or use another name")
        tokens.append(Token(name, role, collections, hash_secret(secret)))
    return secret


def revoke_token(path: Path, name: str) -> None:
    """Remove a token from a file of hashed tokens."""
    with _edit_tokens(path) as tokens:
        if all(token.name != name for token in tokens):
            raise NotFoundError(f"no token is named {name!r}")
        tokens[:] = [token for token in tokens if token.name != name]


@contextlib.contextmanager
def _edit_tokens(path: Path) -> Iterator[list[Token]]:
    lock = FileLock(f"{path}.lock")
    with translate_write_errors(path):
        locked = lock.acquire()
    with locked:
        tokens = read_hashed_tokens(path) if path.exists() else []
        yield tokens
        with replace_file(path, mode=0o600) as temporary:
            lines = (json.dumps(dataclasses.asdict(token)) + "\n" for token in tokens)
            temporary.write_text("".join(lines))


def _read_lines(path: Path) -> dict[int, str]:
    """Return the lines by number, without blank lines and those that start with #."""
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it isn't UTF-8 text")
        raise InvalidInputError(f"can't read the file of tokens: {cause}") from None
    return {number: line for number, line in enumerate(lines, 1) if line and line[0] != "#"}
