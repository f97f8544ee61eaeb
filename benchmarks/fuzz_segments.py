"""Fuzzes the segment table parser: `python -m benchmarks.fuzz_segments SECONDS [--seed N]`.

Each mutated file gets a matching checksum, so the parser alone must reject it.
"""

import argparse
import contextlib
import itertools
import json
import random
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from earmark.api import StorageError
from earmark.index.kernels.budget import HOST
from earmark.index.store.segment import SUFFIX, Columns, Segment, SegmentFile, SegmentWriter

_JSON_VALUES: list[Any] = [
    *(None, True, False, 0, 1, -1, 2, 3, 64, -64, 128, 2**31, 2**63, 2**64, 10**400),
    *(0.5, 64.0, float("nan"), float("inf"), "", "O", "|O", "<U4", "V0", ">i8", "<i8", "<f8"),
    *("|u1", "i8,i8", "(2,)i8", "<M8[s]", "\ud800", [], [[]], [0], [1] * 70, [2**40] * 2, {}),
]


def iter_outcomes(directory: Path, seed: int) -> Iterator[str]:
    """Yield "read" or "rejected" for one mutation after another. Any other error propagates."""
    rng, original = random.Random(seed), _create_segment(directory)
    path = directory / f"mutated{SUFFIX}"
    while True:
        content = rng.choice([_mutate_bytes, _mutate_table])(original, rng)
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        file = SegmentFile(path.stem, len(content), zlib.crc32(content))
        try:
            segment = Segment(directory, file, HOST)
            for slot in range(segment.slot_count):
                for column in segment.get_track_columns(slot).values():
                    column.copy()
            for name in segment.columns:
                segment.get_tensor(name)
        except StorageError:
            yield "rejected"
        else:
            yield "read"


def _create_segment(directory: Path) -> bytes:
    with contextlib.closing(SegmentWriter(directory)) as writer:
        for row_count in 3, 8, 1:
            columns: Columns = {
                "codes": np.ones(row_count, np.uint8),
                "cepstra": np.ones((row_count, 13), np.int8),
                "mean": np.ones((1, 12), np.float32),
            }
            writer.add([columns])
        return (directory / (writer.finish().name + SUFFIX)).read_bytes()


def _mutate_bytes(original: bytes, rng: random.Random) -> bytes:
    content = bytearray(original)
    for _ in range(rng.randint(1, 4)):
        start, length = rng.randrange(len(content) + 1), rng.choice([1, 1, 1, 2, 8, len(content)])
        replacements = rng.randbytes(length), bytes(rng.choices(b'0123456789-[]{},:"', k=length))
        content[start : start + length] = rng.choice([*replacements, b"\xff" * length, b""])
    return bytes(content)


def _mutate_table(original: bytes, rng: random.Random) -> bytes:
    table_offset = len(original) - 8 - int.from_bytes(original[-8:], "little")
    table = json.loads(original[table_offset:-8])
    for _ in range(rng.randint(1, 2)):
        table = _mutate_json(table, rng)
    text = json.dumps(table).encode() if rng.random() < 0.999 else b"[" * 200_000
    return original[:table_offset] + text + len(text).to_bytes(8, "little")


def _mutate_json(value: Any, rng: random.Random) -> Any:
    if isinstance(value, dict) and value and rng.random() < 0.98:
        key, other_key = rng.choices(list(value), k=2)
        remainder = {name: entry for name, entry in value.items() if name != key}
        mutated = value | {key: _mutate_json(value[key], rng)}
        copied = value | {rng.choice([other_key, f"{key}.starts", ""]): value[key]}
        return rng.choices([remainder, copied, mutated], [1, 2, 7])[0]
    if isinstance(value, list) and value and rng.random() < 0.85:
        index = rng.randrange(len(value))
        return [*value[:index], _mutate_json(value[index], rng), *value[index + 1 :]]
    return rng.choice(_JSON_VALUES)


def main() -> None:
    """Fuzz for the given duration, and print the counts of the outcomes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory(prefix="earmark-") as directory:
        outcomes = iter_outcomes(Path(directory), arguments.seed)
        print(dict(Counter(itertools.takewhile(lambda _: time.monotonic() < deadline, outcomes))))


if __name__ == "__main__":
    main()
