"""Tells files apart by their contents, wherever they lie, without reading gigabytes."""

import hashlib

from models.weights.header import Header, mapped

_BUDGET = 16 << 20  # bytes of a file's tensors to read, shared equally among them


def fingerprint(part: Header) -> str:
    """Of the header and of each tensor's start, middle and end. Small tensors count whole.

    Resumable outputs store it, so what is sampled must not change.
    """
    piece = max(1024, _BUDGET // (3 * len(part.tensors) or 1))
    with mapped(part.path) as data:
        digest = hashlib.sha256(data[: part.length])
        for info in part.tensors.values():
            size = min(piece, -(-info.nbytes // 3))
            for start in (0, (info.nbytes - size) // 2, info.nbytes - size):
                digest.update(data[info.offset + start : info.offset + start + size])
    return digest.hexdigest()[:32]
