"""Tokens with roles and collections, their reloading, and the audit log."""

import json
import signal
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import trustme
from click.testing import CliRunner
from google.protobuf import message_factory

from benchmarks.harness import find_earmark_command, wait_until
from earmark.api import (
    Filter,
    InvalidInputError,
    LiveAudio,
    PcmFormat,
    PermissionDeniedError,
    Stored,
    UnauthenticatedError,
    UnavailableError,
)
from earmark.clients import Client
from earmark.clients.cli import main
from earmark.index import Index
from earmark.server import tokens
from earmark.server.access import Access
from earmark.server.http.routing import router
from earmark.server.serving import Server
from earmark.v1.convert import SERVICE
from examples import sounds
from tests.conftest import build_library, cut_excerpt

CLIP = sounds.encode_wav(cut_excerpt(build_library()["low/0"], 0, 4))
ROLES = "read", "write", "admin"
# Every other operation must refuse a collection that its token doesn't permit.
WITHOUT_COLLECTION = {"ListCollections", "ClusterVectors"}


def create_token(role, collections):
    secret = f"{role}-token-0123456789"
    return secret, tokens.Token(f"sales-{role}", role, collections, tokens.hash_secret(secret))


SECRETS = {role: create_token(role, ["sales"])[0] for role in ROLES}
TEAM_ACCESS = Access(tokens=[create_token(role, ["sales"])[1] for role in ROLES])


@pytest.fixture(scope="module")
def team_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("teams")
    with Index(directory / "index") as index:
        for name in "sales", "legal":
            index.create_collection(name).add(CLIP, id=f"{name}-call")
        options = {"access": TEAM_ACCESS, "http_port": 0, "audit_log": directory / "audit.jsonl"}
        with Server(index, **options) as server:
            server.audit_log = options["audit_log"]
            yield server


def connect_http(server, secret):
    headers = {"authorization": f"Bearer {secret}"}
    return httpx.Client(base_url=f"http://{server.http_address}", headers=headers, trust_env=False)


@pytest.mark.parametrize("method", [*SERVICE.methods], ids=lambda method: method.name)
def test_rpc_refuses_another_collection(team_server, method):
    def call_rpc(collection):
        fields = method.input_type.fields_by_name
        values = {"collection": collection, "name": collection, "id": "legal-call"}
        request = request_type(**{name: value for name, value in values.items() if name in fields})
        if "source" in fields:
            request.source = "sales"
        rpc = channel.stream_stream(f"/{SERVICE.full_name}/{method.name}")
        metadata = [("authorization", f"Bearer {SECRETS['admin']}")]
        try:
            return grpc.StatusCode.OK, b"".join(
                rpc(iter([request.SerializeToString()]), 60, metadata)
            )
        except grpc.RpcError as error:
            return error.code(), error.details().replace(collection, "NAME").encode()

    request_type = message_factory.GetMessageClass(method.input_type)
    with grpc.insecure_channel(team_server.address) as channel:
        code, content = call_rpc("legal")
        assert (code, content) == call_rpc("absent")
    assert (code == grpc.StatusCode.PERMISSION_DENIED) != (method.name in WITHOUT_COLLECTION)
    assert b"legal" not in content


@pytest.mark.parametrize("route", router.routes, ids=lambda route: route.name)
def test_route_refuses_another_collection(team_server, route):
    queries = {"GetExcerpt": "id=a&end_seconds=1", "SearchCollection": "source=sales"}
    query = queries.get(route.name, "id=a" if route.path.endswith("/recording") else "")
    url, (method,) = f"{route.path.format(collection='legal')}?{query}", route.methods
    with connect_http(team_server, SECRETS["admin"]) as http:
        response = http.request(method, url, json={} if route.body_field else None)
        assert (response.status_code == 403) != (route.name in WITHOUT_COLLECTION)
        assert "legal" not in response.text.replace("collection 'legal'", "")
        assert http.request(method, url, headers={"authorization": ""}).status_code == 401


def test_scoped_token_reaches_no_other_collection_indirectly(team_server):
    stored = Stored("legal-call", "legal")
    with Client(team_server.address, collection="sales", token=SECRETS["read"]) as client:
        assert [match.id for match in client.search(CLIP).matches] == ["sales-call"]
        assert [collection.name for collection in client.list_collections()] == ["sales"]
        assert (client.stats().recordings, client.stats().disk_bytes) == (1, 0)
        for call in (
            lambda: client.search(stored),
            lambda: client.similar(stored),
            lambda: client.audit(stored),
            lambda: [*client.search_all(stored)],
            lambda: [*client.search_collection("legal")],
        ):
            with pytest.raises(PermissionDeniedError):
                call()


def test_roles_limit_writes_and_the_audit_log_records_them(team_server):
    def connect(secret):
        return Client(team_server.address, collection="sales", token=secret)

    team_server.audit_log.unlink()
    with connect(SECRETS["write"]) as client:
        client.add(CLIP, id="a", labels={"customer": "private value"})
        client.list_collections()
        with pytest.raises(PermissionDeniedError, match="admin"):
            client.delete_collection("sales", force=True)
        assert client.delete_many(Filter(labels={"customer": "private value"})) == 1
    with connect_http(team_server, SECRETS["read"]) as http:
        assert http.delete("/v1/collections/sales/recording?id=sales-call").status_code == 403
        assert http.get("/v1/collections", headers={"origin": "null"}).status_code == 403
    with connect("unknown-0123456789") as client, pytest.raises(UnauthenticatedError):
        client.stats()
    entries = [json.loads(line) for line in team_server.audit_log.read_text().splitlines()]
    assert [[*entry.values()][1:] for entry in entries] == [
        ["AddRecording", "OK", "sales-write", "sales", 1],
        ["DeleteCollection", "PERMISSION_DENIED", "sales-write", None, 0],
        ["DeleteRecordings", "OK", "sales-write", "sales", 1],
        ["DeleteRecording", "PERMISSION_DENIED", "sales-read", "sales", 0],
        [None, "PERMISSION_DENIED", None, None, 0],
        ["GetStats", "UNAUTHENTICATED", None, None, 0],
    ]
    assert [*entries[0]] == ["time", "method", "code", "token", "collection", "count"]
    assert team_server.audit_log.stat().st_mode & 0o777 == 0o600


def test_tokens_command_stores_only_hashes(tmp_path):
    def run_command(*arguments):
        return CliRunner().invoke(main, ["tokens", *arguments, "--tokens", str(path)])

    path = tmp_path / "tokens"
    secret = run_command("create", "=a", "--role", "write", "--collection", "sales").stdout.strip()
    assert tokens.read_hashed_tokens(path) == [
        tokens.Token("=a", "write", ["sales"], tokens.hash_secret(secret))
    ]
    assert secret not in path.read_text() and path.stat().st_mode & 0o777 == 0o600
    assert run_command("create", "=a", "--all-collections").exit_code == 1
    assert run_command("create", "b").exit_code == 2
    assert "sales" in run_command("list").stdout
    assert run_command("revoke", "=a").exit_code == 0
    assert Access(tokens=tokens.read_hashed_tokens(path)).index_tokens() == {}
    path.write_text(secret)
    with pytest.raises(InvalidInputError, match="line 1") as raised:
        tokens.read_hashed_tokens(path)
    assert secret not in str(raised.value)


def test_revocation_cancels_open_streams(index):
    def iter_chunks():
        yield bytes(1000)
        finished.wait(60)

    finished, (secret, token) = threading.Event(), create_token("read", None)
    with (
        Server(index, access=Access(tokens=[token])) as server,
        Client(server.address, token=secret) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        stream = thread.submit(
            lambda: [*client.monitor(LiveAudio(iter_chunks(), pcm=PcmFormat(8000)))]
        )
        wait_until(
            lambda: any(call.token for call in server._guard._slots["streams"].list_holders())
        )
        server.reload_access(Access(tokens=[]))
        assert isinstance(stream.exception(30), UnavailableError)
        finished.set()


def test_sighup_rotates_tokens_and_certificates_under_load(tmp_path):
    def issue_certificate(name):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(tmp_path / name)
        issued = authority.issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
        return tmp_path / name

    def reload_server():
        server.send_signal(signal.SIGHUP)
        return json.loads(server.stderr.readline())["message"]

    def call_until_finished():
        call_count = 0
        while not (finished.is_set() and call_count):
            call_count += 1 + client.stats().recordings
        return call_count

    def get_http_status(authority, secret):
        context = ssl.create_default_context(cafile=authority)
        with httpx.Client(verify=context, trust_env=False, timeout=60) as http:
            url = f"https://{status['http_address']}/v1/collections"
            return http.get(url, headers={"authorization": f"Bearer {secret}"}).status_code

    path, finished, old_authority = tmp_path / "tokens", threading.Event(), issue_certificate("old")
    retained, old = (tokens.create_token(path, name, "read", None) for name in ("kept", "old"))
    command = [find_earmark_command(), "serve", "--index", "index", "--port", "0", "--json"]
    command += ["--http-port", "0", "--tokens", path]
    command += ["--tls-cert", "server.pem", "--tls-key", "server.pem"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as server, ThreadPoolExecutor(3) as pool:
        try:
            status = json.loads(server.stdout.readline())
            assert json.loads(server.stderr.readline())["message"] == "serving"
            with Client(status["address"], token=retained, tls_ca=old_authority) as client:
                assert client.stats().recordings == 0
                assert get_http_status(old_authority, old) == 200
                load = [pool.submit(call_until_finished) for _ in range(3)]
                new = tokens.create_token(path, "new", "read", None)
                tokens.revoke_token(path, "old")
                new_authority = issue_certificate("new")
                assert "reloaded" in reload_server()
                path.write_text("invalid")
                assert "stay in use" in reload_server()
                finished.set()
                assert all(future.result() for future in load)
            assert [get_http_status(new_authority, secret) for secret in (old, new)] == [401, 200]
            with Client(status["address"], token=new, tls_ca=new_authority) as client:
                assert client.stats().recordings == 0
        finally:
            finished.set()
            server.kill()
