"""The two outcomes of a fault in audio: a recorded decode error, or a refusal."""

from earmark.api import limits
from earmark.api.errors import InvalidInputError

# The start of the decode error for tracks that were left out. It implies no corruption.
SKIPPED_TRACKS_NOTE = "only audio track"


def record_decode_error(decode_errors: list[str], message: str) -> None:
    """Append `message` to `decode_errors`, unless it is already there."""
    if message not in decode_errors:
        decode_errors.append(message)


def check_duration(seconds: float) -> None:
    """Raise `InvalidInputError` if `seconds` exceeds the limit on a file's duration."""
    if seconds > limits.MAX_AUDIO_HOURS * 3600:
        raise InvalidInputError(f"the audio is over {limits.MAX_AUDIO_HOURS} hours long")
