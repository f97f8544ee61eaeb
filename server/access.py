"""Who may connect: the server's TLS settings and tokens."""

import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from earmark.api.errors import InvalidInputError
from earmark.api.security import File, Role, check_token, is_loopback, read_pem
from earmark.server.tokens import Token, hash_secret


@dataclass(frozen=True)
class Access:
    """With any tokens, every call needs one. With `tls_client_ca`, clients need a certificate.

    `read_tokens` and `write_tokens` are the texts of tokens for every collection, with the roles
    read and admin. An empty `tokens`, unlike None, admits nobody else.
    """

    tls_cert: File | None = None
    tls_key: File | None = None
    tls_client_ca: File | None = None
    read_tokens: Sequence[str] = field(default=(), repr=False)
    write_tokens: Sequence[str] = field(default=(), repr=False)
    allow_insecure: bool = False
    tokens: Sequence[Token] | None = None

    def check(self, host: str) -> None:
        """Refuse incomplete TLS settings, and settings that are insecure on `host`."""
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_key):
            raise InvalidInputError("TLS needs both --tls-cert and --tls-key")
        if is_loopback(host) or self.allow_insecure:
            return
        if self.index_tokens() is None and not self.tls_client_ca:
            raise InvalidInputError(
                f"anyone who reaches {host} could read and delete the index: give --tokens"
                " or --tls-client-ca, or else --allow-insecure"
            )
        if not self.tls_cert:
            raise InvalidInputError(
                f"tokens would reach {host} unencrypted: give --tls-cert and --tls-key, or"
                " --allow-insecure if a proxy encrypts them"
            )

    def index_tokens(self) -> dict[str, Token] | None:
        """Return the tokens by their hashes, or None if calls need no token."""
        if self.tokens is None and not (self.read_tokens or self.write_tokens):
            return None
        tokens = [
            *(self.tokens or ()),
            *_name_tokens(self.write_tokens, "write-token", "admin"),
            *_name_tokens(self.read_tokens, "read-token", "read"),
        ]
        return {token.sha256: token for token in tokens}

    def load_certificates(self) -> "Certificates | None":
        """Read and validate the TLS files, or return None without TLS."""
        key, chain = read_pem(self.tls_key, "PRIVATE KEY"), read_pem(self.tls_cert, "CERTIFICATE")
        if not (key and chain and self.tls_cert):
            return None
        client_roots = read_pem(self.tls_client_ca, "CERTIFICATE")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:  # gRPC would only say that it can't bind the port.
            context.load_cert_chain(self.tls_cert, self.tls_key)
            if client_roots:
                context.load_verify_locations(self.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except ssl.SSLError as error:
            raise InvalidInputError(
                f"the TLS key doesn't match the certificate, or a PEM block is invalid: {error}"
            ) from None
        configuration = grpc.ssl_server_certificate_configuration([(key, chain)], client_roots)
        return Certificates(configuration, context)


@dataclass(frozen=True)
class Certificates:
    """The same TLS settings, for gRPC and for HTTP."""

    grpc_configuration: grpc.ServerCertificateConfiguration
    http_context: ssl.SSLContext


def _name_tokens(secrets: Sequence[str], prefix: str, role: Role) -> list[Token]:
    for secret in secrets:
        check_token(secret, "a token")
    return [
        Token(f"{prefix}-{number}", role, None, hash_secret(secret))
        for number, secret in enumerate(secrets, 1)
    ]
