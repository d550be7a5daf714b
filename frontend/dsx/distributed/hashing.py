"""A number that ranks compare in place of a value."""

import hashlib


def digest(value: object) -> int:
    found = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    return int.from_bytes(found, signed=True)
