"""What every call passes through: its token, its load limit, its status, metrics and logs."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator, Mapping

from grpc import StatusCode

from earmark.api.archive import Archive
from earmark.api.errors import (
    EarmarkError,
    PermissionDeniedError,
    StorageError,
    UnauthenticatedError,
)
from earmark.server.call import Call
from earmark.server.call_slots import CallSlots
from earmark.server.logs import AuditLog
from earmark.server.methods import POLICIES
from earmark.server.metrics import Metrics
from earmark.server.tokens import Token, hash_secret
from earmark.v1 import convert

logger = logging.getLogger(__name__)

_REFUSAL_CODES = (
    StatusCode.UNAUTHENTICATED,
    StatusCode.PERMISSION_DENIED,
    StatusCode.RESOURCE_EXHAUSTED,
)


class CallError(Exception):
    """The status that a failed call reports to its client."""

    def __init__(self, code: StatusCode, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class Guard:
    """Shared by the gRPC and HTTP servers, so their limits and counters are too."""

    def __init__(
        self,
        archive: Archive,
        metrics: Metrics,
        max_calls: Mapping[str, int],
        audit_log: AuditLog | None,
    ) -> None:
        self._archive, self._metrics, self._audit_log = archive, metrics, audit_log
        self._slots = {name: CallSlots[Call](name, count) for name, count in max_calls.items()}
        self._tokens: Mapping[str, Token] | None = {}
        # Prometheus validates and locks on each look-up of a labelled metric.
        self._get_metric = functools.cache(lambda metric, *labels: metric.labels(*labels))

    def set_tokens(self, tokens: Mapping[str, Token] | None) -> None:
        """Replace the tokens, by hash, and cancel the calls of any that was removed."""
        self._tokens = tokens
        for slots in self._slots.values():
            for call in slots.list_holders():
                if call.token and (tokens or {}).get(call.token.sha256) is None:
                    call.cancel()

    @contextlib.contextmanager
    def guard_call(
        self,
        method: str,
        authorization: str,
        cancel: Callable[[], object],
        get_abort_code: Callable[[], StatusCode | None],
        collection: str = "",
    ) -> Iterator[Call]:
        """Run a call in the block. Any error leaves it as a `CallError`.

        `get_abort_code` returns a status only if the client has gone or its deadline has passed.
        `collection` is for the audit log, if it is known before the request is read.
        """
        start_time, code, message = time.perf_counter(), StatusCode.CANCELLED, ""
        policy, call = POLICIES[method], Call(self._archive, self._metrics, cancel)
        try:
            if collection:
                call.set_collection_name(collection)
            call.token = self._authenticate(authorization)
            if call.token and not call.token.has_role(policy.role):
                role = "read-only" if call.token.role == "read" else "not an admin's"
                raise PermissionDeniedError(f"the token is {role}")
            with (
                self._slots[policy.load_class].hold_slot(call),
                self._get_metric(self._metrics.active_calls, policy.load_class).track_inprogress(),
            ):
                yield call
            code = StatusCode.OK
        except CallError as error:
            code, message = error.code, error.message
        except EarmarkError as error:
            code, message = convert.error_to_status(error), str(error)
            if isinstance(error, StorageError):
                logger.error("%s", error, extra={"method": method})
        except Exception:
            logger.exception("a call failed", extra={"method": method})
            code, message = StatusCode.INTERNAL, "an internal error: see the server's log"
        finally:
            if code != StatusCode.OK:
                code = get_abort_code() or code
            self._record_call(method, call, code, message, time.perf_counter() - start_time)
        if code != StatusCode.OK:
            raise CallError(code, message)

    def log_refused_request(self) -> None:
        """Record an HTTP request that was refused before it was routed."""
        if self._audit_log:
            code = StatusCode.PERMISSION_DENIED.name
            self._audit_log.write_entry(
                method=None, code=code, token=None, collection=None, count=0
            )

    def _authenticate(self, authorization: str) -> Token | None:
        if (tokens := self._tokens) is None:
            return None
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError("the server needs a token: `authorization: Bearer TOKEN`")
        if token := tokens.get(hash_secret(secret.strip())):
            return token
        raise UnauthenticatedError("the token isn't one that the server knows")

    def _record_call(
        self, method: str, call: Call, code: StatusCode, message: str, seconds: float
    ) -> None:
        self._get_metric(self._metrics.calls, method, code.name).inc()
        self._get_metric(self._metrics.call_seconds, method).observe(seconds)
        fields = {"method": method, "code": code.name}
        logger.debug("call", extra=fields | {"seconds": seconds, "error": message})
        if self._audit_log and (POLICIES[method].role != "read" or code in _REFUSAL_CODES):
            self._audit_log.write_entry(
                **fields,
                token=call.token.name if call.token else None,
                collection=call.collection_name,
                count=call.changed_count,
            )
