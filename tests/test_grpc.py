"""The server as other languages see it: raw stubs, status codes, health and reflection."""

import logging

import grpc
import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from earmark.api import Filter, InvalidInputError, UnavailableError, limits
from earmark.clients import Client
from earmark.index import Index
from earmark.server.serving import Server
from earmark.v1 import earmark_pb2 as pb
from earmark.v1.earmark_pb2_grpc import EarmarkStub
from examples import sounds
from tests.conftest import build_library, cut_excerpt

WAV = sounds.encode_wav(build_library()["low/0"])
AUDIO = pb.Audio(content=WAV)
INVALID = grpc.StatusCode.INVALID_ARGUMENT


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return EarmarkStub(channel)


def test_server_offers_health_and_reflection_on_loopback(server, channel):
    assert server.address.startswith("127.0.0.1:")
    for service in "", "earmark.v1.Earmark":
        response = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert response.status == response.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert "earmark.v1.Earmark" in database.get_services()
    assert (
        database.FindFileContainingSymbol("earmark.v1.Earmark").name == "earmark/v1/earmark.proto"
    )


def test_unset_fields_take_defaults(stub):
    stub.AddRecording(pb.AddRecordingRequest(id="a", audio=AUDIO))
    pcm = (cut_excerpt(build_library()["low/0"], 6, 3) * 32767).astype("<i2").tobytes()
    clip = pb.Audio(content=pcm, pcm=pb.PcmFormat(sample_rate=8000))
    (match,) = stub.Search(pb.SearchRequest(audio=clip)).matches
    assert (match.id, match.start_seconds) == ("a", pytest.approx(6, abs=0.02))
    assert stub.FindSimilar(pb.FindSimilarRequest(audio=clip)).neighbours[0].id == "a"
    assert stub.ListRecordings(pb.ListRecordingsRequest()).recordings[0].id == "a"
    assert stub.Cluster(pb.ClusterRequest()).clusters[0].members == ["a"]


@pytest.mark.parametrize(
    ("rpc", "message", "code", "cause"),
    [
        ("AddRecording", pb.AddRecordingRequest(audio=AUDIO), INVALID, "id is empty"),
        ("AddRecording", pb.AddRecordingRequest(id="b"), INVALID, "audio is empty"),
        (
            "AddRecording",
            pb.AddRecordingRequest(id="a", audio=AUDIO),
            grpc.StatusCode.ALREADY_EXISTS,
            "'a'",
        ),
        (
            "AddRecording",
            pb.AddRecordingRequest(id="b", audio={"continued": True}),
            INVALID,
            "stream",
        ),
        ("GetRecording", pb.GetRecordingRequest(id="é" * 2000), grpc.StatusCode.NOT_FOUND, "éé"),
        ("DeleteRecording", pb.DeleteRecordingRequest(id="b"), grpc.StatusCode.NOT_FOUND, "'b'"),
        ("ListRecordings", pb.ListRecordingsRequest(page_size=-1), INVALID, "page_size"),
        ("Search", pb.SearchRequest(audio=AUDIO, top_k=-1), INVALID, "top_k"),
        ("Search", pb.SearchRequest(audio=AUDIO, method=9), INVALID, "method 9"),
        (
            "Search",
            pb.SearchRequest(audio=AUDIO, min_confidence=float("nan")),
            INVALID,
            "min_confidence",
        ),
        ("Search", pb.SearchRequest(audio={"content": WAV, "pcm": {}}), INVALID, "sample_rate"),
        ("SearchBatch", pb.SearchBatchRequest(clips=[{}] * 1025), INVALID, "1024"),
        ("FindSimilar", pb.FindSimilarRequest(), INVALID, "either"),
        ("Cluster", pb.ClusterRequest(bandwidth=0), INVALID, "bandwidth"),
        ("Cluster", pb.ClusterRequest(detail=0), INVALID, "detail"),
        ("Cluster", pb.ClusterRequest(ids=["b"]), grpc.StatusCode.NOT_FOUND, "'b'"),
    ],
    ids=range(16),
)
def test_invalid_request_returns_status_and_cause(stub, rpc, message, code, cause):
    stub.AddRecording(pb.AddRecordingRequest(id="a", audio=AUDIO))
    with pytest.raises(grpc.RpcError) as raised:
        getattr(stub, rpc)(message)
    assert raised.value.code() == code and cause in raised.value.details()


@pytest.mark.parametrize("method", [pb.METHOD_AUTO, pb.METHOD_TWO_STAGE])
def test_search_batch_isolates_invalid_clip(stub, method):
    stub.AddRecording(pb.AddRecordingRequest(id="a", audio=AUDIO))
    clips = [
        {"content": b"junk"},
        {"content": sounds.encode_wav(cut_excerpt(build_library()["low/0"], 6, 3))},
        {"pcm": {}},
    ]
    results = stub.SearchBatch(pb.SearchBatchRequest(clips=clips, method=method)).results
    assert [(result.error.code, len(result.matches)) for result in results] == [
        (3, 0),
        (0, 1),
        (3, 0),
    ]


def test_add_recordings_discards_incomplete_upload(stub, index):
    def iter_parts(id, finished):
        yield pb.AddRecordingRequest(id=id, audio={"content": WAV[:999], "continued": True})
        yield pb.AddRecordingRequest(audio={"content": WAV[999:], "continued": not finished})

    responses = stub.AddRecordings(iter([*iter_parts("whole", True), *iter_parts("cut", False)]))
    assert next(responses).recording.duration_seconds == 20
    with pytest.raises(grpc.RpcError, match="ended inside an upload"):
        next(responses)
    assert [item.id for item in index.list()] == ["whole"]
    assert not list((index.path / ".earmark-uploads").iterdir())


def test_internal_error_hides_details(stub, index, monkeypatch):
    monkeypatch.setattr(index, "stats", lambda: {}["secret"])
    with pytest.raises(grpc.RpcError) as raised:
        stub.GetStats(pb.GetStatsRequest())
    assert (
        raised.value.code() == grpc.StatusCode.INTERNAL and "secret" not in raised.value.details()
    )


def test_port_in_use_and_stopped_server_are_reported(server, tmp_path):
    with Index(tmp_path / "other") as other:
        for host in "127.0.0.1", "localhost":
            with pytest.raises(UnavailableError, match="port is in use"):
                Server(other, host=host, port=int(server.address.split(":")[1]))
        with Server(other) as stopped:
            address = stopped.address
    with Client(address) as client, pytest.raises(UnavailableError, match=address):
        client.stats()


def test_device_is_selected_and_reported(client, tmp_path):
    assert client.stats().device.startswith("cuda" if torch.cuda.is_available() else "cpu")
    with pytest.raises(UnavailableError, match="cuda:99"):
        Index(tmp_path / "other", device="cuda:99")
    with pytest.raises(InvalidInputError, match="tpu"):
        Index(tmp_path / "other", device="tpu")


def test_add_recordings_isolates_invalid_time(stub):
    times = None, {"utc_offset_seconds": 3600}, {"time": {"seconds": 5}}
    requests = (pb.AddRecordingRequest(id=str(t), audio=AUDIO, recorded_at=t) for t in times)
    assert [response.error.code for response in stub.AddRecordings(requests)] == [0, 3, 0]


def test_client_reports_oversized_request(client):
    request = pb.SearchRequest(audio=pb.Audio(content=bytes(limits.MAX_MESSAGE_BYTES)))
    with pytest.raises(InvalidInputError, match="the request is over"):
        client._call(client._stub.Search, request)


def test_oversized_message_is_counted_as_resource_exhausted(stub, caplog):
    caplog.set_level(logging.DEBUG, "earmark.server.guard")
    with pytest.raises(grpc.RpcError) as raised:
        stub.Search(pb.SearchRequest(audio=pb.Audio(content=bytes(limits.MAX_MESSAGE_BYTES))))
    assert raised.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert [record.code for record in caplog.records] == ["RESOURCE_EXHAUSTED"]


def test_delete_with_empty_ids_deletes_nothing(stub, client):
    def delete_labelled(**fields):
        filter = pb.Filter(labels={"team": "sales"}, **fields)
        return stub.DeleteRecordings(pb.DeleteRecordingsRequest(filter=filter)).count

    for id in "abc":
        client.add(WAV[:9000], id=id, labels={"team": "sales"})
    assert delete_labelled(ids=[], only_ids=True) == 0
    assert client.delete_many(Filter(ids=[], labels={"team": "sales"})) == 0
    with pytest.raises(grpc.RpcError, match="only_ids"):
        delete_labelled(ids=["a"])
    assert delete_labelled(ids=["a"], only_ids=True) == 1
    assert client.delete_many(Filter(ids=["b"], labels={"team": "sales"})) == 1
    assert delete_labelled() == 1
