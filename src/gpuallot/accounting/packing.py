"""Turn values into the bytes that are stored, and back."""

import zlib
from collections.abc import Sequence
from typing import Final, TypeVar

import msgspec

_T = TypeVar("_T")

VERSION: Final = 1
# With a third more for base64, that is half of what etcd takes.
MAX_BYTES: Final = 550_000
_MAX_UNPACKED_BYTES: Final = 64 * 2**20


class UnreadableError(ValueError):
    """Stored use is damaged, or of a later release."""


def check_version(version: int) -> None:
    """Raises UnreadableError for a format that this release doesn't know."""
    if version != VERSION:
        raise UnreadableError(f"its format has version {version}, and this release reads {VERSION}")


def pack(value: object) -> bytes:
    """Compressed MessagePack."""
    return zlib.compress(msgspec.msgpack.encode(value))


def pack_in_parts(items: Sequence[object]) -> list[bytes]:
    """Lists of these items, in their order, each within MAX_BYTES."""
    data, half = pack(items), len(items) // 2
    if len(data) <= MAX_BYTES or not half:
        return [data] if items else []
    return pack_in_parts(items[:half]) + pack_in_parts(items[half:])


def unpack(data: bytes, form: type[_T]) -> _T:
    """Raises UnreadableError."""
    inflater = zlib.decompressobj()
    try:
        plain = inflater.decompress(data, _MAX_UNPACKED_BYTES)
        if not inflater.eof:
            raise UnreadableError("its data is cut short, or too large")
        return msgspec.msgpack.decode(plain, type=form)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UnreadableError(f"its data is damaged ({error})") from error
