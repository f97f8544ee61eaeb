"""The server's log, on standard error, and its audit log. Both have a JSON object on each line."""

import json
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

from pythonjsonlogger.json import JsonFormatter

from earmark.api.output_files import translate_write_errors

logger = logging.getLogger(__name__)


def start_logging(level: str) -> None:
    """Send every logger's records to standard error, and Earmark's from `level` up."""
    handler = logging.StreamHandler()
    names = {"levelname": "level", "name": "logger", "exc_info": "traceback"}
    fields = ["levelname", "name", "message"]
    handler.setFormatter(JsonFormatter(fields, rename_fields=names, timestamp="time"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("earmark").setLevel(level.upper())


class AuditLog:
    """An append-only file. It is opened for each entry, so it can be rotated by renaming."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with translate_write_errors(path):
            self._append(b"")

    def write_entry(self, **fields: object) -> None:
        """Append a line. If that fails, the server's log gets the entry."""
        entry = json.dumps({"time": datetime.now(UTC).isoformat(), **fields})
        try:
            self._append(f"{entry}\n".encode())
        except OSError as error:
            logger.error("can't write the audit log: %s", error.strerror, extra={"entry": entry})

    def _append(self, content: bytes) -> None:
        with open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(content)
