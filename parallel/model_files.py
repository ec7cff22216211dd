"""A model whose files may be spread over the hosts of a job."""

import hashlib
from collections.abc import Mapping
from typing import Any

from models.sources.locate import locate
from models.weights.fingerprint import fingerprint
from models.weights.header import Header
from models.weights.parts import read_model, read_parts


def model_header(spec: str, overrides: Mapping[str, Any] | None = None) -> Header:
    return read_model(locate(spec), overrides)


def model_fingerprint(spec: str) -> str:
    return hashlib.sha256("".join(map(fingerprint, read_parts(locate(spec)))).encode()).hexdigest()[:32]
