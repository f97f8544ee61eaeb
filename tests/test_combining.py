"""Moving recordings between indexes and shards: merging, resharding and renaming."""

import dataclasses
from datetime import datetime

import numpy as np
import pytest
import torch

from earmark.api import InvalidInputError, StorageError, UnavailableError
from earmark.api.errors import AlreadyExistsError
from earmark.api.requests import Update
from earmark.index import Index
from earmark.index.model.weights import Model, Settings, read_default_model
from earmark.index.store.directory import Store
from earmark.shards import layout
from earmark.shards.combining import combine_indexes
from earmark.shards.object_store import ObjectStore
from earmark.shards.renaming import rename_across_shards
from tests.conftest import add_all, add_bulk, build_library, cut_excerpt, search_samples
from tests.shard_helpers import MUSIC, VOICE, list_contents, list_ids, run_cli


@pytest.mark.parametrize("interference", [None, "update", "replace", "delete"])
def test_rename_across_shards_loses_no_concurrent_write(tmp_path, interference):
    def call_shard_of(id, operation):
        result = operation(shards[id])
        if id == "new" and (write := pending_writes.pop(interference, None)):
            write()
        return result

    with Index(tmp_path / "a") as first, Index(tmp_path / "b") as second:
        source, target = (
            index.create_collection("calls", split_channels=True) for index in (first, second)
        )
        shards = {"old": source, "new": target}
        fields = {"id": "old", "sample_rate": 8000, "labels": {"k": "v"}, "replace": True}
        original = source.add(np.stack([VOICE, MUSIC]), **fields)
        pending_writes = {
            "update": lambda: source.update("old", labels={"k": "changed"}),
            "replace": lambda: source.add(np.stack([MUSIC, VOICE]), **fields),
            "delete": lambda: source.delete("old"),
        }
        if interference:
            with pytest.raises(UnavailableError, match="changed while"):
                rename_across_shards(call_shard_of, Update("old", new_id="new"))
            assert list_ids(target) == []
            assert list_ids(source) == ([] if interference == "delete" else ["old"])
        else:
            renamed = rename_across_shards(call_shard_of, Update("old", new_id="new"))
            assert renamed == target.get("new") == dataclasses.replace(original, id="new")
            (match,) = search_samples(target, cut_excerpt(MUSIC, 1, 3))
            assert (match.id, match.channel, list_ids(source)) == ("new", 2, [])


def test_merge_and_reshard_preserve_recordings_and_matches(tmp_path, location):
    clips, everything = (
        [cut_excerpt(x, 4, 3) for x in build_library().values()],
        dict(build_library()),
    )
    with Index(tmp_path / "whole") as whole, Index(tmp_path / "a") as a, Index(tmp_path / "b") as b:
        for index, part in (whole, slice(None)), (a, slice(7)), (b, slice(7, None)):
            add_bulk(index, dict([*everything.items()][part]) | {"deleted": VOICE})
            index.delete("deleted")
        for index in whole, b:
            calls = index.create_collection("calls", split_channels=True)
            recorded_at = datetime.fromisoformat("2020-01-01T10:00+02:00")
            fields = {"labels": {"k": "v"}, "recorded_at": recorded_at, "source_version": "7"}
            calls.add(np.stack([VOICE, MUSIC]), id="call", sample_rate=8000, **fields)
        a.create_collection("calls")  # Empty, so the other's setting applies.
        expected = repr(list_contents(whole)), whole.search_batch(clips, sample_rate=8000)
    assert (
        run_cli("merge", a.path, b.path, "--into", location, "--shards", 3)[1][0]["recordings"]
        == 13
    )
    assert run_cli("reshard", location, "--into", tmp_path / "two", "--shards", 2)[0] == 0
    assert run_cli("merge", tmp_path / "two", "--into", tmp_path / "one")[0] == 0
    with Index(tmp_path / "one", create=False) as one:
        assert repr(list_contents(one)) == expected[0] and one.verify().faults == []
        for actual, reference in zip(
            one.search_batch(clips, sample_rate=8000), expected[1], strict=True
        ):
            assert dataclasses.astuple(actual.matches[0])[:6] == pytest.approx(
                dataclasses.astuple(reference.matches[0])[:6], abs=1e-4
            )
    for command in ("search", "--id", "x"), ("add", __file__):
        code, _, error = run_cli(*command, "--index", location)
        assert code == 1 and "--ray" in error


def test_rejected_merge_leaves_no_target(tmp_path, location):
    other = Model(
        Settings(silence_db=20), Model.from_bytes(read_default_model()).tensors
    ).to_bytes()
    Store(tmp_path / "other", torch.device("cpu"), create=True, model=other).close()
    with Index(tmp_path / "a") as a, Index(tmp_path / "split") as split:
        add_all(a, {"x": VOICE})
        add_all(split.create_collection("default", split_channels=True), {"y": VOICE})
    for second, error, message in (
        ("other", InvalidInputError, r"different feature settings \(silence_db\)"),
        ("a", AlreadyExistsError, "'x' is in the collection 'default' of two"),
        ("split", AlreadyExistsError, "channels apart in only one"),
        ("absent", StorageError, "no index"),
    ):
        for target, shards in (location, 2), (tmp_path / "plain", None):
            with pytest.raises(error, match=message):
                combine_indexes([a.path, tmp_path / second], target, shards=shards)
            assert ObjectStore(target).list_names() == []
    for shards in 2, None:
        with pytest.raises(InvalidInputError, match="already exists"):
            combine_indexes([a.path], split.path, shards=shards)
    combine_indexes([tmp_path / "other"], location, shards=1)
    assert ObjectStore(location).read(layout.MODEL_FILENAME) == other


def test_shard_index_of_id_is_stable():
    assert [layout.Layout(7, "").get_shard_index(id) for id in ("a", "b", "é", "/calls/1.wav")] == [
        4,
        0,
        3,
        1,
    ]
