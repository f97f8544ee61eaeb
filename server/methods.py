"""The role and the load class of each operation. HTTP routes have the names of the RPCs."""

from typing import NamedTuple

from google.protobuf.descriptor import MethodDescriptor

from earmark.api.security import Role
from earmark.v1 import convert


class Policy(NamedTuple):
    role: Role  # The lowest role that may call the method.
    load_class: str  # A key of `limits.MAX_CALLS`.


def _get_role(method: MethodDescriptor) -> Role:
    if method.name in convert.READ_ONLY_METHODS:
        return "read"
    return "admin" if method.name == "DeleteCollection" else "write"


def _get_load_class(method: MethodDescriptor) -> str:
    if method.name == "Monitor":
        return "streams"
    if method.name.startswith("AddRecording"):
        return "adds"
    if method.server_streaming or method.name in ("Cluster", "VerifyIndex"):
        return "long-calls"
    return "searches" if method.name.startswith(("Search", "FindSimilar")) else "other-calls"


POLICIES = {
    **{
        method.name: Policy(_get_role(method), _get_load_class(method))
        for method in convert.SERVICE.methods
    },
    "GetExcerpt": Policy("read", "long-calls"),  # Only over HTTP.
    "ServerReflectionInfo": Policy("read", "other-calls"),
}
