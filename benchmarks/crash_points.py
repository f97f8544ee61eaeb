"""Kills an embedded index at a random I/O call of an add, delete, compaction, backup or restore.

A forked child runs one operation, and reports each write before it starts and once it is
acknowledged. The parent checks a copy of what is left, so the next child inherits its WAL
and partial files.
"""

import contextlib
import itertools
import multiprocessing
import random
import shutil
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from earmark.api import Filter, NewRecording
from earmark.index import Index
from earmark.index.features.columns import CODES_COLUMN
from earmark.index.kernels.budget import HOST
from earmark.index.store.directory import Store
from earmark.index.store.maintenance import verify_store
from examples import sounds

FORKSERVER_MODULES = [__name__, "earmark.clients.cli", "earmark.server.serving", "loky"]
OPERATIONS = "add", "delete", "compaction", "backup", "restore"
_VERSIONS = [sounds.encode_wav(sounds.synthesise_music(200 + n, 0.5 + n / 8)) for n in range(4)]
_IDS = [str(index) for index in range(24)]
_IO_FUNCTIONS = frozenset(
    ("open", "write", "flush", "fsync", "close", "rename", "replace", "unlink", "mkdir", "rmdir")
) | {"execute", "executemany", "executescript", "backup", "__exit__"}
_IO_MODULES = "posix", "_io", "sqlite3"
# The kill comes up to this long after its call starts, so it also lands inside SQLite's commits.
_MAX_KILL_DELAY_SECONDS = 0.002

# Each id's index into `_VERSIONS`. In a change, None deletes the recording.
type State = Mapping[str, int | None]


def run_crash_point_test(directory: Path, kill_count: int, *, seed: int) -> Counter[str]:
    """Raise `AssertionError` if an acknowledged write is lost, or a write is partly applied."""
    rng, counts = random.Random(seed), Counter[str]()
    checker = _Checker(directory)
    io_call_counts = dict.fromkeys(OPERATIONS, 0)  # From the last run that wasn't killed.
    for operation in itertools.islice(itertools.cycle(OPERATIONS), kill_count):
        is_killed = False
        while not is_killed:
            # A limit of 0 kills nothing. A few overshoot, so that the last calls are covered.
            limit = io_call_counts[operation] and rng.randint(1, io_call_counts[operation] + 5)
            messages = _run_child(directory, operation, checker.state, limit, rng.random())
            if not (is_killed := "finished" not in dict(messages)):
                io_call_counts[operation] = max(io_call_counts[operation], messages[-1][1])
            counts["Acknowledged writes"] += checker.check(operation, messages)
        counts[f"Kills in {operation}"] += 1
    return counts


class _Checker:
    """Tracks what `index` and the latest complete backup, `saved`, must contain."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._versions_by_codes = directory, dict[bytes, int]()
        self.state: State = {_IDS[version]: version for version in range(len(_VERSIONS))}
        with Index(directory / "index", device="cpu") as index:
            index.add_many(_create_items(self.state))
            index.backup(directory / "saved")
        for id, codes in _read_codes(directory / "index").items():
            self._versions_by_codes[codes] = int(id)
        self._saved_state: State = self.state

    def check(self, operation: str, messages: list[tuple[str, Any]]) -> int:
        """Check the directory after a child's `messages`. Return the acknowledged write count."""
        pending, acknowledged_count = dict[str, int | None](), 0
        for name, change in messages:
            if name == "started":
                pending = change
            elif name == "acknowledged":
                self.state = _apply_change(self.state, change)
                pending = {id: version for id, version in pending.items() if id not in change}
                acknowledged_count += len(change)
        is_finished = "finished" in dict(messages)
        allowed = [self.state, _apply_change(self.state, pending)]
        if None not in pending.values():  # Adds commit in order, in any number of transactions.
            prefixes = (dict(list(pending.items())[:count]) for count in range(len(pending)))
            allowed += [_apply_change(self.state, prefix) for prefix in prefixes]
        if operation == "restore":
            allowed = [self._saved_state] if is_finished else [self.state, self._saved_state]
        copy = shutil.copytree(self._directory / "index", self._directory / "copy")
        self.state = self._expect_state(copy, allowed)
        shutil.rmtree(copy)
        if operation == "backup" and (is_finished or (self._directory / "backup").exists()):
            self._saved_state = self._expect_state(self._directory / "backup", [self.state])
            if leftovers := list(self._directory.glob(".backup.*")) if is_finished else []:
                raise AssertionError(f"a complete backup left {leftovers}")
            shutil.rmtree(self._directory / "saved")
            (self._directory / "backup").rename(self._directory / "saved")
        return acknowledged_count

    def _expect_state(self, path: Path, allowed: list[State]) -> State:
        actual = {id: self._versions_by_codes[codes] for id, codes in _read_codes(path).items()}
        if actual not in allowed:
            raise AssertionError(f"{path} holds {actual}, and not one of {allowed}")
        return actual


def _read_codes(path: Path) -> dict[str, bytes]:
    """Verify an index, and return each recording's stored ZCR codes, which identify its audio."""
    with contextlib.closing(Store(path, HOST, create=False)) as store:
        if faults := verify_store(store).faults:
            raise AssertionError(f"{path} is corrupt: {faults}")
        codes = {
            view.ids[slot]: view.segment.get_track_columns(slot)[CODES_COLUMN].tobytes()
            for view in store.get_snapshot().views
            for slot in view.slots.tolist()
        }
        if len(codes) != sum(collection.recordings for collection in store.list_collections()):
            raise AssertionError(f"{path} has recordings without features")
        return codes


def _apply_change(state: State, change: State) -> State:
    return {id: version for id, version in {**state, **change}.items() if version is not None}


def _create_items(change: State) -> list[NewRecording]:
    return [
        NewRecording.of(_VERSIONS[version], id=id, replace=True)
        for id, version in change.items()
        if version is not None
    ]


def _run_child(*arguments: object) -> list[tuple[str, Any]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(FORKSERVER_MODULES)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_operation, args=(sender, *arguments))
    messages = []
    with receiver, contextlib.suppress(EOFError):
        with sender:
            process.start()
        while True:
            messages.append(receiver.recv())
    process.join()
    if process.exitcode not in (0, -signal.SIGALRM):
        raise AssertionError(f"the child failed with exit code {process.exitcode}")
    return messages


def _run_operation(
    sender: Connection, directory: Path, operation: str, state: State, limit: int, seed: float
) -> None:
    rng, io_calls = random.Random(seed), itertools.count(1)

    def count_io_call() -> None:
        if next(io_calls) == limit:
            # Unhandled, SIGALRM ends the process as abruptly as SIGKILL, and needs no thread.
            signal.setitimer(signal.ITIMER_REAL, _MAX_KILL_DELAY_SECONDS ** rng.uniform(1, 2))

    def add(index: Index) -> None:
        change = {id: rng.randrange(len(_VERSIONS)) for id in rng.sample(_IDS, rng.randint(1, 5))}
        sender.send(("started", change))
        for result in index.add_stream(_create_items(change)):
            sender.send(("acknowledged", {result.unwrap().id: change[result.id]}))

    def delete(index: Index) -> None:
        change = dict.fromkeys(rng.sample(sorted(state), min(len(state), rng.randint(1, 3))))
        sender.send(("started", change))
        index.delete_many(Filter(ids=list(change)))
        sender.send(("acknowledged", change))

    if operation == "restore":
        with _observe_io_calls(count_io_call):
            Index.restore(directory / "saved", directory / "index", replace=True)
    else:
        index = Index(directory / "index", device="cpu", create=False)
        with _observe_io_calls(count_io_call, in_compaction=operation == "compaction"):
            if operation in ("add", "compaction"):
                add(index)
            if operation in ("delete", "compaction"):
                delete(index)
            if operation == "backup":
                index.backup(directory / "backup")
            if operation == "compaction":
                threading.current_thread().name = "earmark-compaction"  # `close` erases on it.
                index.close()
        signal.setitimer(signal.ITIMER_REAL, 0)
        index.close()
    signal.setitimer(signal.ITIMER_REAL, 0)
    sender.send(("finished", next(io_calls)))


@contextlib.contextmanager
def _observe_io_calls(
    callback: Callable[[], None], *, in_compaction: bool = False
) -> Iterator[None]:
    """Run `callback` before each file or SQLite call, either of compaction or of other threads."""

    def profile(_: object, event: str, function: Any) -> None:
        if event == "c_call" and function.__name__ in _IO_FUNCTIONS:
            module = function.__module__ or type(function.__self__).__module__
            is_compaction = threading.current_thread().name.startswith("earmark-compaction")
            if module in _IO_MODULES and is_compaction == in_compaction:
                callback()

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield
    finally:
        threading.setprofile_all_threads(None)
