"""Rewrites the command line so that Hydra takes text as typed.

Left alone, its grammar refuses commas, quotes and Chinese, reads `true` and `[a]` as values, and expands `${...}`.
"""

import json
import logging
import re
from argparse import ArgumentError
from contextlib import suppress

from hydra._internal.utils import get_args_parser
from hydra.core.override_parser.types import Quote, QuotedString

from launcher.settings import Config, Form, leaves
from models.errors import UserError

log = logging.getLogger(__name__)

_OVERRIDE = re.compile(r"\+{0,2}(?P<key>[\w.]+)=(?P<value>.*)", re.DOTALL)
_FORMS = {name: key.metadata.get("form") for name, _, key in leaves(Config())}
_USE_KEYS = (
    "Arguments are key=value, as in model=m.gguf. --help lists the keys, and docs/flags.md translates the flags of "
    "llama.cpp and vLLM."
)
_TAKE_A_VALUE = {
    "--cfg",
    "-c",
    "--package",
    "-p",
    "--config-path",
    "-cp",
    "--config-name",
    "-cn",
    "--config-dir",
    "-cd",
}


def protect(arguments: list[str]) -> list[str]:
    sweep = "--multirun" in arguments or "-m" in arguments
    flags: list[str] = []
    overrides: list[str] = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if argument.startswith("-") or before in _TAKE_A_VALUE or (before in ("--info", "-i") and "=" not in argument):
            if argument.startswith("--") and (key := argument[2:].partition("=")[0]) in _FORMS:
                raise UserError(f"There is no flag --{key}. {_USE_KEYS}")
            flags.append(argument)
        else:
            overrides.append(_rewrite(argument, sweep))
    if flags:
        _check_flags(flags)
    return overrides + flags  # Hydra refuses a flag between two overrides


def _check_flags(flags: list[str]) -> None:
    """Hydra would answer a flag of llama.cpp or vLLM with a list of its own."""
    parser = get_args_parser()
    parser.exit_on_error = False
    try:
        if unknown := [word for word in parser.parse_known_args(flags)[1] if word.startswith("-")]:
            raise UserError(f"There is no flag {unknown[0].partition('=')[0]}. {_USE_KEYS}")
    except ArgumentError as error:
        raise UserError(f"Cannot read {' '.join(flags)} ({error}). {_USE_KEYS}") from error


def typed_values(arguments: list[str]) -> dict[str, str]:
    """The values on the command line, by key. All of `metadata.*` counts as one key."""
    matches = filter(None, map(_OVERRIDE.fullmatch, arguments))
    return {re.sub(r"^metadata\..*", "metadata", match["key"]): match["value"].strip("'\"") for match in matches}


def _rewrite(argument: str, sweep: bool) -> str:
    if not (match := _OVERRIDE.fullmatch(argument)):
        return argument
    key, value = match["key"], match["value"]
    form = _FORMS.get(key)
    if key == "sampling.stop":
        return f"{key}={_stop_list(value)}"
    if form is Form.TEXTS and (value[:1].isalpha() or value == "*") and not (sweep and "," in value):
        return f"{key}=[{','.join(_text(item.strip()) for item in value.split(','))}]"  # as in q_proj,v_proj
    if key == "sampling.response_format" and value != "null" and not re.match(r"\{\s*\w", value):
        return f"{key}={_text(value)}"  # JSON or a path, and not a dict in Hydra's grammar
    if key == "sampling.logit_bias":
        return f"++{key}={value}"  # its token ids are new keys to Hydra
    if key.startswith("metadata."):
        # Any key may be named, without Hydra's + for a new one.
        return f"++{key}={_text(value) if key.endswith('chat_template') else value}"
    if key == "engine.draft" and (sweep or value.startswith(("'", '"')) or "${" in value):
        return argument  # Hydra's grammar, as in the scripts that task=plan of earlier releases wrote
    if form in (Form.PATH, Form.PRESET_OR_FILE):
        if value.startswith(("[", "{")) and (form is Form.PRESET_OR_FILE or key == "lora"):
            texts = [_inert(value)]
        else:
            items = value.split(",") if sweep else [value]
            texts = [item if item == "null" and key not in ("model", "input") else _text(item) for item in items]
        # Hydra would look for a bare value among the presets, and refuse a path. `config` unwraps {file:VALUE}.
        return f"{key}={','.join(text if form is Form.PATH else f'{{file:{text}}}' for text in texts)}"
    if form is Form.OUTPUT and sweep:
        return f"{key}={_quoted(value)}"  # ${...} stays live, to give each job its own file
    if form in (Form.TEXT, Form.OUTPUT):
        return f"{key}={_text(value)}"
    return argument


def _stop_list(value: str) -> str:
    """One text, a JSON list, or a list in Hydra's grammar."""
    if not (value.startswith("[") and value.endswith("]")):
        if re.search(r"\\[nt]", value):
            log.warning("sampling.stop=%s keeps its backslash. For a line break, write '[\"\\n\"]'.", value)
        return f"[{_text(value)}]"
    with suppress(ValueError, RecursionError):
        if all(isinstance(item, str) for item in json.loads(value)):
            return f"[{','.join(map(_text, json.loads(value)))}]"
    if re.fullmatch(r"\[[^,'\"]+\]", value):
        log.warning(
            "sampling.stop=%s is a list of the text %s. To keep the brackets, write '[\"%s\"]'.",
            value,
            value[1:-1],
            value,
        )
    return _inert(value)


def _text(value: str) -> str:
    return _quoted(_inert(value))


def _inert(value: str) -> str:
    """Escape each `${`, and the backslashes before it."""
    return re.sub(r"(?<!\\)(\\*)\$\{", lambda match: match[1] * 2 + "\\${", value)


def _quoted(value: str) -> str:
    return QuotedString(value, Quote.single).with_quotes()
