"""Encodes messages as msgpack, and decodes them with type checks.

Paths, and error messages that quote them, can contain lone surrogates, which msgspec rejects. Such a message takes a
slower path through the msgpack library.
"""

from typing import Any

import msgpack
import msgspec

from specd.ipc.messages import Message


class MalformedMessageError(Exception):
    """The peer sent `data` that is not a valid message."""

    def __init__(self, reason: str, data: bytes) -> None:
        super().__init__(reason)
        self.data = data


def _convert_numpy_scalar(value: Any) -> Any:
    """Return the Python equivalent of a NumPy scalar, without importing NumPy."""
    if not hasattr(value, "item"):
        raise TypeError(f"A message cannot contain a value of type {type(value).__name__}.")
    return value.item()


_encoder = msgspec.msgpack.Encoder(enc_hook=_convert_numpy_scalar)
_framing_validator = msgspec.msgpack.Decoder(msgspec.Raw)
_decoder: "msgspec.msgpack.Decoder[Message]" = msgspec.msgpack.Decoder(Message)


def encode_message(message: object) -> bytes:
    try:
        return _encoder.encode(message)
    except UnicodeEncodeError:
        fields = msgspec.to_builtins(message, builtin_types=(bytes,), enc_hook=_convert_numpy_scalar)
        return bytes(msgpack.packb(fields, unicode_errors="surrogatepass"))


def decode_message(data: bytes) -> Message:
    """Return the message in `data`. Raise MalformedMessageError if it is not one, or if a field has the wrong type."""
    try:
        # This builds no objects, so a corrupt array header cannot allocate memory for items that do not follow.
        _framing_validator.decode(data)
        return _decode_typed(data)
    except (msgspec.DecodeError, ValueError, TypeError, RecursionError) as error:
        raise MalformedMessageError(repr(error), data) from error


def _decode_typed(data: bytes) -> Message:
    try:
        return _decoder.decode(data)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError):  # which of these invalid UTF-8 raises depends on the version
        fields = msgpack.unpackb(data, unicode_errors="surrogatepass")
        message: Message = msgspec.convert(fields, Message, builtin_types=(bytes,))
        return message
