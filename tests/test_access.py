"""Tokens, TLS, and the requirements for listening beyond loopback."""

import logging
import socket

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from earmark.api import (
    InvalidInputError,
    PermissionDeniedError,
    UnauthenticatedError,
    UnavailableError,
)
from earmark.clients import Client
from earmark.server.access import Access
from earmark.server.serving import Server
from earmark.server.tokens import read_tokens
from earmark.v1.convert import READ_ONLY_METHODS, SERVICE
from tests.conftest import add_all, add_bulk, build_library, search_samples

READ, WRITE = "read-only-0123456789", "read-write-0123456789"
TOKENS = Access(read_tokens=[READ], write_tokens=[WRITE])
VOICE = build_library()["low/0"]


@pytest.fixture
def pems(tmp_path):
    authority, stranger = trustme.CA(), trustme.CA()
    blobs = {"ca": authority.cert_pem, "other ca": stranger.cert_pem}
    for name, issuer in ("server", authority), ("client", authority), ("stranger", stranger):
        issued = issuer.issue_cert("127.0.0.1")
        blobs |= {name: issued.cert_chain_pems[0], f"{name} key": issued.private_key_pem}
    for name, blob in blobs.items():
        blob.write_to_path(tmp_path / name)
    return {name: tmp_path / name for name in blobs}


def test_tokens_authorise_by_role_and_are_not_logged(index, caplog):
    caplog.set_level(logging.DEBUG, "earmark")
    wrong_token = "not-the-token-0123456789"
    with Server(index, access=TOKENS) as server:
        with Client(server.address, token=WRITE) as client:
            add_bulk(client, {"a": VOICE})
        with Client(server.address, token=READ) as client:
            assert search_samples(client, VOICE)[0].id == "a"
            for add in add_all, add_bulk:
                with pytest.raises(PermissionDeniedError, match="read-only"):
                    add(client, {"b": VOICE})
        for token in None, wrong_token:
            with Client(server.address, token=token) as client, pytest.raises(UnauthenticatedError):
                client.stats()
    assert [item.id for item in index.list()] == ["a"]
    logged = repr([vars(record) for record in caplog.records]) + repr(TOKENS)
    assert "UNAUTHENTICATED" in logged and not any(
        token in logged for token in (READ, WRITE, wrong_token)
    )


def test_every_method_but_health_requires_a_token(index):
    def get_status(path, *metadata):
        try:
            list(channel.stream_stream(path)(iter([b""]), 10, metadata))
        except grpc.RpcError as error:
            return error.code().name

    writes = {m.name for m in SERVICE.methods if m.name.startswith(("Add", "Cre", "Del", "Upd"))}
    assert writes == {method.name for method in SERVICE.methods} - READ_ONLY_METHODS
    with Server(index, access=TOKENS) as server, grpc.insecure_channel(server.address) as channel:
        for method in SERVICE.methods:
            path = f"/{SERVICE.full_name}/{method.name}"
            assert get_status(path) == "UNAUTHENTICATED"
            is_denied = get_status(path, ("authorization", f"bearer {READ}")) == "PERMISSION_DENIED"
            assert is_denied == (method.name in writes)
        reflection = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        assert get_status(reflection) == "UNAUTHENTICATED"
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert response.status == response.SERVING


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_requires_trusted_certificates(index, pems, mutual):
    def can_connect(**options):
        with Client(server.address, **options) as client:
            try:
                return client.stats().recordings == 0
            except UnavailableError:
                return False

    access = Access(pems["server"], pems["server key"], pems["ca"] if mutual else None)
    with Server(index, access=access) as server:
        assert can_connect(tls_ca=pems["ca"], tls_cert=pems["client"], tls_key=pems["client key"])
        assert can_connect(tls_ca=pems["ca"]) != mutual
        if mutual:
            credentials = {"tls_cert": pems["stranger"], "tls_key": pems["stranger key"]}
            assert not can_connect(tls_ca=pems["ca"], **credentials)
        else:
            assert not can_connect() and not can_connect(tls_ca=pems["other ca"])


def test_server_rejects_insecure_settings(index, pems):
    for host, access, cause in [
        ("0.0.0.0", Access(), "anyone"),
        ("::", Access(pems["server"], pems["server key"]), "anyone"),
        ("0.0.0.0", TOKENS, "unencrypted"),
        ("127.0.0.1", Access(pems["server"]), "both"),
        ("127.0.0.1", Access(tls_client_ca=pems["ca"]), "both"),
        ("127.0.0.1", Access(pems["server"], pems["client key"]), "doesn't match"),
        ("127.0.0.1", Access(pems["server"], pems["ca"]), "private key"),
        ("127.0.0.1", Access(write_tokens=["short"]), "16 to"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            Server(index, host=host, access=access)
    Access(allow_insecure=True).check("0.0.0.0")
    Access(pems["server"], pems["server key"], pems["ca"]).check("0.0.0.0")
    with pytest.raises(InvalidInputError, match="unencrypted"):
        Client("earmark.invalid:1", token=READ)


def test_read_tokens_accepts_bom_and_hides_tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_bytes(f"\ufeff{READ} \r\n\r\n# the night shift\r\n{WRITE}".encode())
    assert read_tokens(path) == [READ, WRITE]
    for content, cause in ("", "no token"), (f"{READ} {WRITE}", "line 1"):
        path.write_text(content)
        with pytest.raises(InvalidInputError, match=cause) as raised:
            read_tokens(path)
        assert READ not in str(raised.value)


@pytest.mark.parametrize("variable", ["grpc_proxy", "https_proxy", "GRPC_ADDRESS_HTTP_PROXY"])
def test_loopback_client_ignores_proxy(index, monkeypatch, variable):
    with Server(index, access=TOKENS) as server, socket.create_server(("127.0.0.1", 0)) as proxy:
        scheme = "" if variable.isupper() else "http://"
        monkeypatch.setenv(variable, "{}{}:{}".format(scheme, *proxy.getsockname()))
        monkeypatch.setenv("GRPC_ADDRESS_HTTP_PROXY_ENABLED_ADDRESSES", "127.0.0.0/8")
        monkeypatch.setenv("no_grpc_proxy", "")
        with Client(server.address, token=READ, timeout=30) as client:
            assert client.stats().recordings == 0
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
