"""Secure aggregation's masks, as docs/dev/formats.md gives them. It prints the known answers for the Rust."""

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

LABEL = b"fedferry masks 2"
CONTEXT = "round 7"
RANGE = 1000.0
WEIGHTS = {"oslo": 3.0, "bern": 1.5, "zürich": 2.0, "lyon": 0.0}
# The struct code of each dtype.
DTYPES = {"F32": "f", "F16": "e", "F64": "d", "I64": "q"}
START: dict[str, tuple[str, list[float]]] = {
    "weight": ("F32", [0.5, -1.25, 3.0, -math.inf, 1e-3]),
    "large": ("F16", [0.0] * 8193),
    "half": ("F16", [1.0, -2.0, 0.25]),
    "double": ("F64", [0.1, 7.0]),
    "count": ("I64", [10, -4, 2**40]),
}


def secret_of(site: str) -> bytes:
    return hashlib.sha256(site.encode()).digest()


def public_of(site: str) -> bytes:
    return bytes(X25519PrivateKey.from_private_bytes(secret_of(site)).public_key().public_bytes_raw())


def stored(dtype: str, values: list[float]) -> bytes:
    return struct.pack(f"<{len(values)}{DTYPES[dtype]}", *values)


def rounded(dtype: str, values: list[float]) -> tuple[float, ...]:
    return struct.unpack(f"<{len(values)}{DTYPES[dtype]}", stored(dtype, values))


def trained(site: str, name: str) -> list[float]:
    dtype, values = START[name]
    step = ord(site[0]) - 110
    if name == "large":
        return [step * 2.0**-24] * len(values)
    return [value + (step * place if dtype == "I64" else step / (place + 1.7)) for place, value in enumerate(values)]


def stream(site: str, other: str, length: int) -> bytes:
    fields = [LABEL, CONTEXT.encode()]
    for name in sorted(WEIGHTS):
        fields += [name.encode(), struct.pack("<d", WEIGHTS[name]), public_of(name), b"\0"]
    roster = hashlib.sha256(b"".join(struct.pack("<Q", len(field)) + field for field in fields)).digest()
    theirs = X25519PrivateKey.from_private_bytes(secret_of(other)).public_key()
    secret = X25519PrivateKey.from_private_bytes(secret_of(site)).exchange(theirs)
    info = LABEL + b"".join(map(public_of, sorted([site, other])))
    key = HKDF(SHA256(), 32, roster, info).derive(secret)
    return bytes(Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(length)))


def width_and_range(name: str) -> tuple[int, float]:
    """The bytes of a tensor's masked values, and the most that those may change by."""
    dtype, values = START[name]
    if dtype == "I64":
        return 8, 2**31
    if dtype == "F64":
        return 8, min(RANGE, 16)
    return (8, RANGE) if len(values) <= 8192 else (4, min(RANGE, 16))


def fixed_point(site: str) -> list[tuple[int, int]]:
    """Each value with its width, the two of the check first."""
    share = WEIGHTS[site] / sum(WEIGHTS[name] for name in sorted(WEIGHTS))
    seed = int.from_bytes(hashlib.sha256(f"{site}\0{CONTEXT}".encode()).digest()[:4], "little")
    words, offset = [(1, 8), (1, 8)], 0
    for name in sorted(START, key=lambda name: (-width_and_range(name)[0], name)):
        dtype, values = START[name]
        width, most = width_and_range(name)
        scale = 2 ** (8 * width - 2 - math.ceil(math.log2(most)))
        pairs = zip(rounded(dtype, values), rounded(dtype, trained(site, name)), strict=True)
        for place, (old, new) in enumerate(pairs):
            steps = Fraction((0.0 if new == old else float(new - old)) * share) * scale
            threshold = Fraction((seed + 0x9E3779B9 * (offset // 4 + place)) % 2**32, 2**32)
            words.append((math.floor(steps) + (steps % 1 > threshold), width))
        offset += width * len(values)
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
    def short(name: str, values: list[float]) -> dict[str, Any]:
        """A tensor as some bytes, and how often they are repeated."""
        count = len(values) if name == "large" else 1
        return {"bytes": stored(START[name][0], values[: len(values) // count]).hex(), "repeated": count}

    def describe(site: str) -> dict[str, Any]:
        data = masked(site)
        return {
            "weight": WEIGHTS[site],
            "secret": secret_of(site).hex(),
            "trained": {name: short(name, trained(site, name)) for name in START},
            "check": data[:16][::-1].hex(),
            "masked_sha256": hashlib.sha256(data[16:]).hexdigest(),
        }

    return {
        "context": CONTEXT,
        "range": RANGE,
        "dtypes": {name: dtype for name, (dtype, _) in START.items()},
        "start": {name: short(name, values) for name, (_, values) in START.items()},
        "sites": {site: describe(site) for site in WEIGHTS},
    }


if __name__ == "__main__":
    print(json.dumps(vectors(), indent=1))
