"""The store against an in-memory model, and the RPCs against malformed requests."""

import contextlib
import errno
import itertools
import os
import resource
import tempfile
from datetime import UTC, datetime, timedelta
from unittest import mock

import grpc
import pytest
from google.protobuf.message_factory import GetMessageClass
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from earmark.api import AlreadyExistsError, Filter, NewRecording, NotFoundError, StorageError
from earmark.clients import Client
from earmark.index import Index
from earmark.server.serving import Server
from earmark.v1.convert import SERVICE
from examples import sounds

SOUNDS = [sounds.synthesise_music(400 + n, 2 + n) for n in range(3)]
START = datetime(2026, 1, 1, tzinfo=UTC)
ids = st.sampled_from(["a", "a/1", "a\0", "b", "é", "%"])
names = st.sampled_from(["default", "other"])
labels = st.dictionaries(st.sampled_from("kl"), st.sampled_from(["", "x", "'"]), max_size=2)
times = st.none() | st.integers(0, 8).map(lambda n: START + timedelta(seconds=n))
filters = st.builds(
    Filter, st.none() | st.lists(ids), st.sampled_from(["", "", "a", "a/"]), labels, times
)
items = st.tuples(ids, st.integers(0, 2), labels, times, st.booleans())
io_faults = (
    st.none()
    | st.tuples(st.sampled_from(["fsync", "open"]), st.integers(0, 2))
    | st.tuples(st.just("file size"), st.sampled_from([0, 3000, 20_000, 60_000, 200_000]))
)


def matches_filter(filter, id, sound_index, labels, time):
    return (
        (filter.ids is None or id in filter.ids)
        and id.startswith(filter.id_prefix)
        and filter.labels.items() <= labels.items()
        and (
            not filter.since
            or bool(time and time + timedelta(seconds=2 + sound_index) > filter.since)
        )
    )


@contextlib.contextmanager
def inject_io_fault(fault):
    """Fail element call of an `os` function, or every write past an offset, SQLite's included."""
    match fault:
        case None:
            yield
        case "file size", max_bytes:
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
            try:
                yield
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        case name, failing_call_index:
            function, call_indices = getattr(os, name), itertools.count()

            def call_or_fail(*arguments, **keywords):
                if next(call_indices) == failing_call_index:
                    raise OSError(errno.EIO, os.strerror(errno.EIO))
                return function(*arguments, **keywords)

            with mock.patch.object(os, name, call_or_fail):
                yield


class StoreMachine(RuleBasedStateMachine):
    """`model` maps a collection, then an id, to `(sound_index, labels, recorded_at)`."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.index = Index(self.directory.name)
        self.index.create_collection("other")
        self.model = {"default": {}, "other": {}}

    def teardown(self):
        self.index.close()
        self.directory.cleanup()

    def select_ids(self, name, filter):
        rows = self.model[name].items()
        return sorted(id for id, fields in rows if matches_filter(filter, id, *fields))

    def read_collection(self, name):
        return {
            item.id: (item.duration_seconds - 2, item.labels, item.recorded_at)
            for item in self.index.collection(name).list()
        }

    @contextlib.contextmanager
    def expect_write(self, name, expected_rows, fault):
        """A write that fails must be applied wholly or not at all, and only a fault may fail it."""
        try:
            with inject_io_fault(fault):
                yield
        except StorageError:
            assert fault
            if self.read_collection(name) != expected_rows:
                return
        self.model[name] = expected_rows

    @initialize(batch=st.lists(items, min_size=1, max_size=4))
    def populate(self, batch):
        self.add("default", batch, None)
        self.search("default", Filter(), 0)  # Compiles, which a file size limit would break.

    @rule(name=names, batch=st.lists(items, min_size=1, max_size=4), fault=io_faults)
    def add(self, name, batch, fault):
        recordings = [
            NewRecording.of(
                SOUNDS[n], id=id, labels=labels, recorded_at=time, replace=replace, sample_rate=8000
            )
            for id, n, labels, time, replace in batch
        ]
        try:
            with inject_io_fault(fault):
                results = self.index.collection(name).add_many(recordings)
        except StorageError:
            assert fault
            return
        for (id, *fields, replace), result in zip(batch, results, strict=True):
            if fault and isinstance(result.error, StorageError):
                continue
            if id in self.model[name] and not replace:
                assert isinstance(result.error, AlreadyExistsError)
            else:
                self.model[name][result.unwrap().id] = tuple(fields)

    @rule(
        name=names,
        id=ids,
        new_labels=labels,
        removed_keys=st.lists(st.just("k")),
        time=times,
        fault=io_faults,
    )
    def update(self, name, id, new_labels, removed_keys, time, fault):
        change = {"labels": new_labels, "remove_labels": removed_keys, "recorded_at": time}
        if id not in self.model[name]:
            with pytest.raises(NotFoundError):
                self.index.collection(name).update(id, **change)
            return
        sound_index, old_labels, old_time = self.model[name][id]
        remaining = {key: value for key, value in old_labels.items() if key not in removed_keys}
        row = sound_index, remaining | new_labels, time or old_time
        with self.expect_write(name, self.model[name] | {id: row}, fault):
            self.index.collection(name).update(id, **change)

    @rule(name=names, filter=filters.filter(bool), fault=io_faults)
    def delete(self, name, filter, fault):
        deleted_ids = self.select_ids(name, filter)
        remaining = {id: row for id, row in self.model[name].items() if id not in deleted_ids}
        with self.expect_write(name, remaining, fault):
            assert self.index.collection(name).delete_many(filter) == len(deleted_ids)

    @rule(name=names, filter=filters, sound_index=st.integers(0, 2))
    def search(self, name, filter, sound_index):
        archive, expected_ids = self.index.collection(name), self.select_ids(name, filter)
        assert [item.id for item in archive.list(filter=filter)] == expected_ids
        similar = archive.similar(SOUNDS[sound_index], sample_rate=8000, filter=filter)
        assert sorted(neighbour.id for neighbour in similar.neighbours) == expected_ids
        matches = archive.search(SOUNDS[sound_index], sample_rate=8000).matches
        expected_ids = sorted(id for id, row in self.model[name].items() if row[0] == sound_index)
        assert sorted(match.id for match in matches) == expected_ids

    @rule(fault=io_faults)
    def reopen(self, fault):
        with inject_io_fault(fault):
            self.index.close()
        self.index = Index(self.directory.name)

    @invariant()
    def check_index_matches_model(self):
        for name, expected_rows in self.model.items():
            assert self.read_collection(name) == expected_rows
            assert self.index.collection(name).stats().recordings == len(expected_rows)
        assert self.index.verify().faults == []


TestStore = StoreMachine.TestCase
TestStore.settings = settings(max_examples=20, stateful_step_count=25)

WAV = sounds.encode_wav(SOUNDS[0])
INTEGERS = st.sampled_from([0, 1, 2, 9, 8000, -1, 2**31 - 1, -(2**31)])
SCALARS = {
    "STRING": st.sampled_from(["", "a", "default", "\0", "'--", "@1", "x" * 5000])
    | st.text(max_size=5),
    "BYTES": st.just(WAV) | st.integers(0, 99).map(lambda n: WAV[:n]) | st.binary(max_size=99),
    "DOUBLE": st.sampled_from([0.5, 1.0]) | st.floats(),
    "BOOL": st.booleans(),
    "INT64": INTEGERS | st.sampled_from([2**63 - 1, -(2**63), 253402300799, -62135596800]),
}


def create_value_strategy(field):
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(SCALARS["STRING"], SCALARS["STRING"], max_size=2)
    scalars = (
        strategy
        for name, strategy in SCALARS.items()
        if field.type == getattr(field, f"TYPE_{name}")
    )
    element = (
        create_message_strategy(field.message_type)
        if field.message_type
        else next(scalars, INTEGERS)
    )
    return st.lists(element, max_size=3) if field.is_repeated else element


def create_message_strategy(descriptor):
    """Few fields at a time, so that a request often gets past the first checks."""
    audio = {"audio": {"content": WAV}} if "audio" in descriptor.fields_by_name else {}
    element = st.one_of(
        [
            st.tuples(st.just(field.name), create_value_strategy(field))
            for field in descriptor.fields
        ]
    )
    return st.lists(element, max_size=3 if descriptor.fields else 0).map(
        lambda pairs: audio | dict(pairs)
    )


@pytest.fixture(scope="module")
def connections(tmp_path_factory):
    with (
        Index(tmp_path_factory.mktemp("malformed")) as index,
        Server(index) as server,
        Client(server.address) as client,
        grpc.insecure_channel(server.address) as channel,
    ):
        yield client, channel


@pytest.mark.parametrize("method", [*SERVICE.methods], ids=lambda method: method.name)
@settings(max_examples=50, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_malformed_request_gets_a_valid_response_or_a_client_error(connections, method, data):
    client, channel = connections
    if not client.stats().recordings:
        client.add(WAV, id="a", recorded_at=START)
    request_class = GetMessageClass(method.input_type)
    valid = create_message_strategy(method.input_type).map(
        lambda fields: request_class(**fields).SerializeToString()
    )
    messages = data.draw(st.lists(valid, min_size=1, max_size=2) | st.lists(st.binary(max_size=20)))
    call = channel.stream_stream(f"/{SERVICE.full_name}/{method.name}")
    state_before = client.list_collections(), list(client.list())
    is_write = method.name.startswith(("Add", "Update", "Delete", "Create"))
    try:
        responses = list(call(iter(messages), 30))
    except grpc.RpcError as error:
        assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS"), error
        assert error.details()
        may_have_changed = is_write and method.server_streaming  # Earlier items were acknowledged.
    else:
        assert method.server_streaming or len(responses) == 1
        for response in responses:
            GetMessageClass(method.output_type).FromString(response)
        may_have_changed = is_write
    if may_have_changed:
        assert client.verify().faults == []
    else:
        assert (client.list_collections(), list(client.list())) == state_before
