"""Translates between messages and `earmark.api`, for both ends of the wire.

A dataclass and its message have the same field names. A field that a message leaves unset takes
the dataclass's default.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta, timezone
from typing import Any, cast

import grpc
from google.protobuf.message import Message

from earmark.api import errors, requests, results
from earmark.api.audio import Audio, LiveAudio, PcmFormat, format_path
from earmark.v1 import earmark_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Earmark"]
READ_ONLY_METHODS = frozenset(
    method.name
    for method in SERVICE.methods
    if method.GetOptions().idempotency_level == method.GetOptions().NO_SIDE_EFFECTS
)

ERROR_STATUS_CODES = {
    errors.InvalidInputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.AlreadyExistsError: grpc.StatusCode.ALREADY_EXISTS,
    errors.StorageError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.DeadlineExceededError: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnauthenticatedError: grpc.StatusCode.UNAUTHENTICATED,
    errors.PermissionDeniedError: grpc.StatusCode.PERMISSION_DENIED,
}
_ERROR_TYPES = {code.value[0]: error_type for error_type, code in ERROR_STATUS_CODES.items()}
_SECOND = timedelta(seconds=1)


def error_to_status(error: errors.EarmarkError) -> grpc.StatusCode:
    """Return the status code that carries an error."""
    return ERROR_STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL)


def status_to_error(code: int, message: str) -> errors.EarmarkError:
    """Create the error for a numeric status code."""
    return _ERROR_TYPES.get(code, errors.EarmarkError)(message)


def to_message[AnyMessage: Message](
    message_type: type[AnyMessage], value: object, **extra_fields: object
) -> AnyMessage:
    """Make a message of a dataclass's fields, and of `extra_fields`."""
    fields = (vars(value) if value is not None else {}) | extra_fields
    return message_type(**_encode_fields(message_type.DESCRIPTOR, fields))


def from_message[Result](dataclass_type: type[Result], message: Message) -> Result:
    """Create a dataclass from the message's fields of the same names."""
    set_fields = {field.name: value for field, value in message.ListFields()}
    if set_fields.get("only_ids"):
        set_fields.setdefault("ids", ())
    return dataclass_type(
        **{
            name: decode(set_fields[name] if name in set_fields else getattr(message, name))
            for name, decode, is_required in _get_field_decoders(
                cast(Any, dataclass_type), message.DESCRIPTOR
            )
            if is_required or name in set_fields
        }
    )


def audio_to_message(audio: Audio | LiveAudio, content: bytes) -> pb.Audio:
    """Create a message with `content`, and the filename and PCM format of `audio`."""
    return pb.Audio(**build_audio_fields(audio, content))


def build_audio_fields(audio: Audio | LiveAudio, content: bytes) -> dict[str, Any]:
    """Return the fields of an `Audio`. A parent message made of them copies `content` only once."""
    pcm = to_message(pb.PcmFormat, audio.pcm) if audio.pcm else None
    return {"content": content, "filename": format_path(audio.filename), "pcm": pcm}


def message_to_audio(message: pb.Audio) -> Audio:
    """Convert a message. An invalid PCM format is kept, and fails when the audio is decoded."""
    pcm = None
    if message.HasField("pcm"):
        try:
            pcm = from_message(PcmFormat, message.pcm)
        except errors.InvalidInputError:  # Other items of a batch must not fail.
            encoding: Any = message.pcm.encoding
            pcm = PcmFormat(message.pcm.sample_rate, encoding=encoding)
    return Audio(message.content, message.filename, pcm)


def message_to_time(message: pb.ClockTime) -> datetime:
    """Convert a message to a datetime at its UTC offset."""
    try:
        if not message.HasField("time"):
            raise ValueError("`time` isn't set")
        zone = timezone(message.utc_offset_seconds * _SECOND)
        return message.time.ToDatetime(UTC).astimezone(zone)
    except (ValueError, OverflowError) as error:
        raise errors.InvalidInputError(f"a ClockTime can't be read: {error}") from None


def _encode_fields(descriptor: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    composite_fields = _get_composite_fields(descriptor)
    return {
        name: _encode_value(composite_fields[name], value) if name in composite_fields else value
        for name, value in values.items()
        if value is not None
    }


@functools.cache
def _get_composite_fields(descriptor: Any) -> dict[str, Any]:
    """Return the message and enum fields by name. The values of others need no conversion."""
    return {
        field.name: field for field in descriptor.fields if field.message_type or field.enum_type
    }


def _encode_value(field: Any, value: Any) -> Any:
    if isinstance(value, str) and field.enum_type:  # `two-stage` is METHOD_TWO_STAGE.
        return f"{field.enum_type.name}_{value}".upper().replace("-", "_")
    if field.message_type is None or isinstance(value, Mapping | Message):
        return value
    if isinstance(value, list):
        return [_encode_value(field, item) for item in value]
    if isinstance(value, datetime):
        clock = pb.ClockTime(utc_offset_seconds=(value.utcoffset() or 0 * _SECOND) // _SECOND)
        clock.time.FromDatetime(value)
        return clock
    if isinstance(value, errors.EarmarkError):
        return {"code": error_to_status(value).value[0], "message": str(value)}
    if isinstance(value, requests.Filter):
        return _encode_fields(field.message_type, vars(value) | {"only_ids": value.ids is not None})
    return _encode_fields(field.message_type, vars(value))


@functools.cache
def _get_field_decoders(
    dataclass_type: Any, descriptor: Any
) -> list[tuple[str, Callable[[Any], Any], bool]]:
    return [
        (
            field.name,
            _create_field_decoder(descriptor.fields_by_name[field.name]),
            field.default is field.default_factory is dataclasses.MISSING,
        )
        for field in dataclasses.fields(dataclass_type)
    ]


def _create_field_decoder(field: Any) -> Callable[[Any], Any]:
    if field.enum_type:
        return functools.partial(_decode_enum, field.enum_type)
    if field.message_type is None:
        return list if field.is_repeated else lambda value: value
    if field.message_type.GetOptions().map_entry:
        return dict
    return lambda value: (
        _decode_message(value) if isinstance(value, Message) else [*map(_decode_message, value)]
    )


def _decode_enum(enum: Any, number: int) -> str:
    if number not in enum.values_by_number:
        raise errors.InvalidInputError(f"{enum.name.lower()} {number} is unknown")
    name: str = enum.values_by_number[number].name
    return name.partition("_")[2].lower().replace("_", "-")


def _decode_message(message: Message) -> object:
    if isinstance(message, pb.Error):
        return status_to_error(message.code, message.message)
    if isinstance(message, pb.ClockTime):
        return message_to_time(message)
    name = message.DESCRIPTOR.name
    return from_message(getattr(results, name, None) or getattr(requests, name), message)
