"""The ways to give a schema, all brought into the form that a request has."""

import os
from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from launcher.settings import Sampling
from models.disk import user_path
from models.errors import UserError

_TYPES = ("text", "json_object", "json_schema")


def response_format(given: Any) -> Any:
    """From a type's name, a JSON schema, a pydantic model or OpenAI's object. Anything else is left to be refused."""
    if hasattr(given, "model_json_schema"):
        given = given.model_json_schema()
    if isinstance(given, str) and given in _TYPES:
        return {"type": given}
    if not isinstance(given, dict) or given.get("type") in _TYPES:
        return given
    if "json_schema" in given or "schema" in given:  # as a schema, this would allow any answer
        return {"type": "json_schema"} | given
    return {"type": "json_schema", "json_schema": {"schema": given}}


def with_format_read(sampling: Sampling) -> Sampling:
    """Loads `sampling.response_format`, which may be JSON text or name a file. A row's own never names one."""
    given = os.fspath(value) if isinstance(value := sampling.response_format, os.PathLike) else value
    if isinstance(given, str) and given not in _TYPES:
        is_json = given.lstrip().startswith("{")
        try:
            text = given if is_json else user_path(given).read_text(encoding="utf-8-sig")
            given = from_json(text, allow_inf_nan=False)
        except OSError as error:
            raise UserError(
                f"Cannot read sampling.response_format={given}: {error.strerror}. "
                "Give json_object, a JSON schema, or a file that holds one."
            ) from None
        except ValueError as error:
            raise UserError(f"sampling.response_format={given[:200]} is not JSON: {error}. Correct it.") from None
    if not isinstance(found := response_format(given), dict | None):
        raise UserError(f"sampling.response_format holds {found!r:.200}, not an object. Give a JSON schema.")
    return replace(sampling, response_format=found)
