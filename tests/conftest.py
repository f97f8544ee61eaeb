import functools
import os
import uuid
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings

from earmark.api import NewRecording
from earmark.api.audio import Url
from earmark.clients import Client
from earmark.index import Index
from earmark.index.model.weights import Model, read_default_model
from earmark.server.serving import Server
from earmark.shards import layout
from earmark.shards.combining import combine_indexes
from earmark.shards.object_store import ObjectStore
from examples import sounds

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


@functools.cache
def build_library():
    """Four recordings of each of three classes, 20 s long."""
    return {
        **{f"low/{n}": sounds.synthesise_voice(n, 20, pitch=105) for n in range(4)},
        **{f"high/{n}": sounds.synthesise_voice(10 + n, 20, pitch=230) for n in range(4)},
        **{f"music/{n}": sounds.synthesise_music(n, 20) for n in range(4)},
    }


def cut_excerpt(samples, start, seconds):
    return samples[round(start * sounds.RATE) :][: round(seconds * sounds.RATE)]


def concatenate_audio(*parts):
    return np.concatenate(parts).astype(np.float32)


def add_bulk(archive, recordings):
    items = (NewRecording.of(x, id=id, sample_rate=sounds.RATE) for id, x in recordings.items())
    for result in archive.add_many(items):
        result.unwrap()


def add_all(archive, recordings):
    for id, samples in recordings.items():
        archive.add(samples, id=id, sample_rate=sounds.RATE)


def search_samples(archive, samples, **options):
    return archive.search(samples, sample_rate=sounds.RATE, **options).matches


def get_offset_seconds(match):
    return match.start_seconds - match.query_start_seconds


@pytest.fixture(scope="session", params=DEVICES)
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def model(device):
    return Model.from_bytes(read_default_model(), device)


@pytest.fixture(scope="session")
def s3():
    """A local S3 server. Everything that the tests start from now on is pointed at it alone."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    variables = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    with mock.patch.dict(os.environ, variables):
        files = Url("s3://").get_filesystem()
        files.mkdir("bucket")
        yield files
    server.stop()


@pytest.fixture
def index(tmp_path):
    with Index(tmp_path / "index") as opened:
        yield opened


@pytest.fixture
def server(index):
    with Server(index) as started:
        yield started


@pytest.fixture
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture(params=["index", "client"])
def archive(request):
    """An empty index, embedded or behind a real server."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def filled(tmp_path_factory):
    """A client of a server that holds `build_library()`. Tests must not write to it."""
    with (
        Index(tmp_path_factory.mktemp("filled")) as opened,
        Server(opened) as started,
        Client(started.address) as connected,
    ):
        add_all(connected, build_library())
        yield connected


@pytest.fixture(params=["directory", "s3"])
def location(request, tmp_path):
    """An unused location, whose name looks like a glob pattern."""
    if request.param == "directory":
        return str(tmp_path / "a [b]*")
    request.getfixturevalue("s3")
    return f"s3://bucket/{uuid.uuid4().hex}/a [b]*"


@pytest.fixture
def shard_store(location):
    combine_indexes([], location, shards=1)
    return layout.get_shard_store(ObjectStore(location), 0)
