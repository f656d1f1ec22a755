"""Keyed hashes of n-grams. Without the secret, a client can neither predict nor provoke a collision."""

import hashlib
import secrets
from typing import Any

from specd.backends.jit.declarations import ir_intrinsic, library_function
from specd.backends.jit.structs import InlineList

MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # the shifts and multipliers of SplitMix64

_SECRET = secrets.token_bytes(16)


def derive_salt_key(cache_salt: int) -> int:
    """Return the secret value under which the n-grams of `cache_salt` are hashed.

    A salt may be predictable. A client that could compute another's indices could detect an n-gram by the entry of its
    own that it overwrites.
    """
    digest = hashlib.blake2b(b"%d" % cache_salt, digest_size=8, key=_SECRET).digest()
    return int.from_bytes(digest, "big", signed=True)


@ir_intrinsic
def mix_key(builder: Any, key: int, value: int) -> int:
    """Return a hash of `value` under `key`. This is LLVM IR, since overflow is undefined for Numba's integers."""
    bits: Any = builder.xor(key, value)
    for shift, multiplier in MIX_ROUNDS:
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, bits.type(shift))), bits.type(multiplier))
    return bits  # type: ignore[no-any-return]


@library_function
def hash_ngram(key: int, token_ids: InlineList[int], end: int, size: int) -> int:
    """Return the hash of the `size` entries of `token_ids` before `end`."""
    digest: int = mix_key(key, size)
    for position in range(end - size, end):
        digest = mix_key(digest, token_ids[position])
    return digest
