"""One file for each kind of model. A subclass of `Family` in any file here is found by its `architecture`."""

import importlib
import pkgutil

from models.errors import UserError
from models.families.base import ARCHITECTURES, Family
from models.weights.header import Header


def family_of(header: Header) -> Family:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    if header.metadata.get("general.type", str, "model") == "adapter":
        raise UserError(f"{header.path} is an adapter, not a model. Give its base model in model=.")
    architecture = header.metadata.get("general.architecture", str)
    if architecture not in ARCHITECTURES:
        known = ", ".join(sorted(ARCHITECTURES))
        raise UserError(f"{header.path} has the unknown architecture {architecture!r}. Use a model of one of: {known}.")
    if not header.tensors:
        raise UserError(f"{header.path} holds no weights, so it serves only task=tokenize. Use the whole model.")
    return ARCHITECTURES[architecture](header)
