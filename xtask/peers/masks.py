"""Secure aggregation's masks, as docs/formats.md gives them. It prints the known answers for the Rust."""

import hashlib
import json
import math
import struct
from fractions import Fraction
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

LABEL = b"fedferry masks 1"
CONTEXT = "round 7"
RANGE = 10.0
WEIGHTS = {"oslo": 3.0, "bern": 1.5, "zürich": 2.0, "lyon": 0.0}
# The struct code of each dtype, and the bytes of its masked values.
DTYPES = {"F32": ("f", 4), "F16": ("e", 4), "F64": ("d", 8), "I64": ("q", 8)}
START: dict[str, tuple[str, list[float]]] = {
    "weight": ("F32", [0.5, -1.25, 3.0, -math.inf, 1e-3]),
    "half": ("F16", [1.0, -2.0, 0.25]),
    "double": ("F64", [0.1, 7.0]),
    "count": ("I64", [10, -4, 2**40]),
}


def secret_of(site: str) -> bytes:
    return hashlib.sha256(site.encode()).digest()


def public_of(site: str) -> bytes:
    return bytes(X25519PrivateKey.from_private_bytes(secret_of(site)).public_key().public_bytes_raw())


def stored(dtype: str, values: list[float]) -> bytes:
    return struct.pack(f"<{len(values)}{DTYPES[dtype][0]}", *values)


def rounded(dtype: str, values: list[float]) -> tuple[float, ...]:
    return struct.unpack(f"<{len(values)}{DTYPES[dtype][0]}", stored(dtype, values))


def trained(site: str, name: str) -> list[float]:
    dtype, values = START[name]
    step = ord(site[0]) - 110
    return [value + (step * place if dtype == "I64" else step / (place + 1.7)) for place, value in enumerate(values)]


def stream(site: str, other: str, length: int) -> bytes:
    fields = [LABEL, CONTEXT.encode()]
    for name in sorted(WEIGHTS):
        fields += [name.encode(), struct.pack("<d", WEIGHTS[name]), public_of(name)]
    roster = hashlib.sha256(b"".join(struct.pack("<Q", len(field)) + field for field in fields)).digest()
    theirs = X25519PrivateKey.from_private_bytes(secret_of(other)).public_key()
    secret = X25519PrivateKey.from_private_bytes(secret_of(site)).exchange(theirs)
    info = LABEL + b"".join(map(public_of, sorted([site, other])))
    key = HKDF(SHA256(), 32, roster, info).derive(secret)
    return bytes(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(length)))


def fixed_point(site: str) -> list[tuple[int, int]]:
    """Each value with its width, the two of the check first."""
    share = WEIGHTS[site] / sum(WEIGHTS[name] for name in sorted(WEIGHTS))
    bits = 30 - math.ceil(math.log2(RANGE))
    words = [(1, 8), (1, 8)]
    for name in sorted(START, key=lambda name: (-DTYPES[START[name][0]][1], name)):
        dtype, values = START[name]
        scale = 2 ** {"I64": 31, "F64": bits + 32}.get(dtype, bits)
        for old, new in zip(rounded(dtype, values), rounded(dtype, trained(site, name)), strict=True):
            change = 0.0 if new == old else float(new - old)
            words.append((round(Fraction(change * share) * scale), DTYPES[dtype][1]))
    return words


def masked(site: str) -> bytes:
    words = fixed_point(site)
    length = sum(width for _, width in words)
    streams = {other: stream(site, other, length) for other in WEIGHTS if other != site}
    data = b""
    for value, width in words:
        for other, mask in streams.items():
            word = int.from_bytes(mask[len(data) : len(data) + width], "little")
            value += word if site < other else -word
        data += (value % 256**width).to_bytes(width, "little")
    return data


def vectors() -> dict[str, Any]:
    def describe(site: str) -> dict[str, Any]:
        return {
            "weight": WEIGHTS[site],
            "secret": secret_of(site).hex(),
            "trained": {name: stored(dtype, trained(site, name)).hex() for name, (dtype, _) in START.items()},
            "check": masked(site)[:16][::-1].hex(),
            "masked": masked(site)[16:].hex(),
        }

    return {
        "context": CONTEXT,
        "range": RANGE,
        "dtypes": {name: dtype for name, (dtype, _) in START.items()},
        "start": {name: stored(*tensor).hex() for name, tensor in START.items()},
        "sites": {site: describe(site) for site in WEIGHTS},
    }


if __name__ == "__main__":
    print(json.dumps(vectors(), indent=1))
