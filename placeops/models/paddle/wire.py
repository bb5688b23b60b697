"""Decodes protobuf's wire format, one level of a message at a time."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from placeops.registry import InvalidArgumentError

MAX_FIELDS = 2_000_000

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_KNOWN_NUMBERS = range(1, 32)


def _malformed(reason: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"it is cut short, or not a Paddle program: {reason}.")


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Return an unsigned number of 7 bits to a byte, the lowest first, and where it ends."""
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for k, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * k
        if byte < 0x80:
            return value % 2**64, at + k + 1
    raise _malformed("a number has no end")


@dataclass
class _Budget:
    """Counts a message, its fields, and all that is inside those."""

    fields: int = 0

    def spend(self, count: int = 1) -> None:
        self.fields += count
        if self.fields > MAX_FIELDS:
            raise InvalidArgumentError(f"it has over {MAX_FIELDS:,} fields and messages.")


class Message:
    """The wire has no types, so the caller reads each field by its number as the type it knows.

    If a field that is not repeated comes twice, the last one counts.
    """

    def __init__(self, data: bytes, budget: _Budget | None = None) -> None:
        self._budget = budget or _Budget()
        self._fields: dict[int, list[int | bytes]] = {}
        self._budget.spend()  # an empty message takes time too
        at = 0
        while at < len(data):
            self._budget.spend()
            tag, at = _varint(data, at)
            number, wire_type = divmod(tag, 8)
            value: int | bytes
            if not number or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
                raise _malformed(f"no field has the tag {tag}")
            if wire_type == _VARINT:
                value, at = _varint(data, at)
            else:
                fixed = _FIXED_BYTES.get(wire_type)
                length, at = (fixed, at) if fixed else _varint(data, at)
                if length > len(data) - at:
                    raise _malformed(f"a field of {length:,} bytes has {len(data) - at:,}")
                value, at = data[at : at + length], at + length
            if number in _KNOWN_NUMBERS:
                self._fields.setdefault(number, []).append(value)

    def count(self, number: int) -> int:
        return len(self._fields.get(number, ()))

    def integers(self, number: int) -> list[int]:
        """Signed, in two's complement. A list may be packed into one field."""
        values = []
        for value in self._fields.get(number, ()):
            if isinstance(value, int):
                values.append(value)
                continue
            at = 0
            while at < len(value):
                self._budget.spend()
                each, at = _varint(value, at)
                values.append(each)
        return [x - 2**64 if x >= 2**63 else x for x in values]

    def floats(self, number: int, code: str) -> list[float]:
        """`code` is "f" for float32, and "d" for float64."""
        data = b"".join(self._bytes(number))
        count, rest = divmod(len(data), struct.calcsize(code))
        if rest:
            raise _malformed("a float is incomplete")
        self._budget.spend(max(count - self.count(number), 0))
        return list(struct.unpack(f"<{count}{code}", data))

    def strings(self, number: int) -> list[str]:
        return [x.decode(errors="surrogateescape") for x in self._bytes(number)]

    def messages(self, number: int) -> Iterator["Message"]:
        return (Message(x, self._budget) for x in self._bytes(number))

    def integer(self, number: int) -> int:
        return (0, *self.integers(number))[-1]

    def string(self, number: int) -> str:
        return ("", *self.strings(number))[-1]

    def message(self, number: int) -> "Message":
        return Message(b"".join(self._bytes(number)), self._budget)  # its parts are merged

    def _bytes(self, number: int) -> list[bytes]:
        values: list[Any] = self._fields.get(number, [])
        if any(isinstance(x, int) for x in values):
            raise _malformed(f"field {number} holds an integer")
        return values
