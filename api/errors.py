"""The errors that Earmark raises, embedded or remote. Their messages name the cause."""


class EarmarkError(Exception):
    """Base of every error that Earmark raises on purpose."""


class InvalidInputError(EarmarkError, ValueError):
    """The caller's audio or arguments can't be used."""


class NotFoundError(EarmarkError, LookupError):
    """No recording has that id, or no collection that name."""


class AlreadyExistsError(EarmarkError):
    """The id exists and `replace` is false, or the collection has other settings."""


class StorageError(EarmarkError):
    """The index directory can't be read or written."""


class UnavailableError(EarmarkError):
    """The server, or the device that was asked for, can't be reached."""


class DeadlineExceededError(UnavailableError):
    """The call took longer than the client's timeout."""


class OverloadedError(EarmarkError):
    """The server is at its limit of concurrent calls of this load class. Nothing was done."""


class UnauthenticatedError(EarmarkError):
    """The token is missing or wrong."""


class PermissionDeniedError(EarmarkError):
    """The token's role or collections don't permit the call."""
