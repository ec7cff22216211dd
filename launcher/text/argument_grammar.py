"""The grammar of a tool's arguments in each notation. llguidance knows JSON, and the rest is built around it."""

import json
import re
from typing import Any

from launcher.text.constraint import BadField
from launcher.text.schemas import Schema, alternatives, listed, part
from launcher.text.tools import GEMMA, JSON, Function, Notation

# With free white space, a model that has nothing to say writes it for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
_MOST_CHARACTERS = 4_000_000  # of one tool's rules, which repeat its schema for each property that refers to it
# What is not enforced in the objects, arrays and strings that are laid out here.
_UNENFORCED = frozenset(
    {"allOf", "not", "if", "patternProperties", "propertyNames", "minProperties", "maxProperties"}
    | {"dependentRequired", "dependentSchemas", "prefixItems", "contains", "uniqueItems", "format"}
)
_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "hostname": _HOST,
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "uri": "[a-zA-Z][a-zA-Z0-9+.-]*:[!#-;=?-Z_a-z~]*",
}


def text(literal: str) -> str:
    return json.dumps(literal, ensure_ascii=False) if literal else ""


def pattern(regex: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(regex, '')}/"


def as_json(schema: Schema, strict: bool) -> str:
    """Unless it is strict, keywords that llguidance cannot enforce are passed over."""
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING | {"lenient": not strict}})


class ArgumentGrammar:
    """`start` is an expression in Lark, which needs `rules` and the terminal ANY. Their names start with `prefix`."""

    def __init__(self, function: Function, notation: Notation, prefix: str) -> None:
        self._function, self._prefix = function, prefix
        self._root = {"type": "object"} | (function.parameters or _NO_ARGUMENTS)
        self._named: dict[str, str] = {}  # the rule for each schema, which may be within itself
        self.rules: list[str] = []
        self._size = 0
        if notation == JSON:
            self.start = as_json(self._root, function.strict)
            return
        try:
            self.start = self._any([self._object(one, notation) for one in alternatives(self._root, self._root)])
        except RecursionError:
            raise self._too_large() from None

    def _too_large(self) -> BadField:
        return BadField(f"The schema of {self._function.name} is too large to enforce. Simplify it.", "tools")

    def _rule(self, body: str, terminal: bool = False) -> str:
        self._size += len(body)
        if self._size > _MOST_CHARACTERS:
            raise self._too_large()
        name = f"{self._prefix}_{len(self.rules)}"
        self.rules.append(f"{name.upper() if terminal else name}: {body}")
        return name.upper() if terminal else name

    def _any(self, options: list[str]) -> str:
        if not options:
            raise BadField(f"The schema of {self._function.name} has a part that no value fits. Correct it.", "tools")
        return f"({' | '.join(options)})"

    def _check(self, schema: Schema) -> None:
        unenforced = sorted(keyword for keyword in schema.keys() & _UNENFORCED if schema[keyword] is not False)
        if self._function.strict and unenforced:
            raise BadField(
                f"The schema of {self._function.name} cannot be enforced in this model's format for tool calls: "
                f"it has {unenforced[0]}. Leave that out, or strict.",
                "tools",
            )

    def _object(self, schema: Schema, notation: Notation) -> str:
        """Its properties in order, or any keys if it names none."""
        self._check(schema)
        required = [key for key in part(schema, "required", list) if isinstance(key, str)]
        others = schema.get("additionalProperties", True)
        properties = part(schema, "properties", dict)
        properties = properties | {key: others for key in required if key not in properties}
        keys = sorted(properties, key=str.lower) if notation.sorted_keys else list(properties)
        comma, first, later = text(notation.comma), "", ""  # what may follow no member, and what may follow some
        if "properties" not in schema and others is not False:
            member = self._member("/[a-zA-Z0-9_-]{1,64}/", others, notation)
            later = self._rule(f"({comma} {member})*")
            first = self._rule(f"({member} {later})?")
        for key in reversed(keys):
            member = self._member(text(key), properties[key], notation)
            if key in required:
                first, later = self._rule(f"{member} {later}"), self._rule(f"{comma} {member} {later}")
            else:
                first, later = self._rule(f"{member} {later} | {first}"), self._rule(f"({comma} {member})? {later}")
        return f"{text(notation.open)} {first} {text(notation.close)}"

    def _member(self, key: str, schema: Any, notation: Notation) -> str:
        before, after = notation.key.split("{key}")

        def head(string: str) -> str:
            """One terminal, since the lexer does not go back from a key that starts as another does."""
            return self._rule(f"{text(before)} {key} {text(after.replace('{string}', string))}", terminal=True)

        if notation.quote:
            value = self._gemma(schema) if notation.quote == GEMMA.quote else self._json(schema)
            return self._rule(f"{head('')} {value}")
        options = alternatives(schema, self._root)
        strings = [self._string(one, "", notation.after) for one in options if one["type"] == "string"]
        others = [self._json(one) for one in options if one["type"] != "string"]
        members = [f"{head('true')} {self._any(strings)}"] if strings else []
        members += [f"{head('false')} {self._any(others)} {text(notation.after)}"] if others else []
        return self._rule(self._any(members))

    def _json(self, schema: Any) -> str:
        """The tool's schema goes along, so that references into it still hold."""
        written = json.dumps(schema if isinstance(schema, dict) else {})
        if '"$ref": "#' in written:
            whole = {"$defs": {"tool": self._root}} | json.loads(written)
            written = json.dumps(whole).replace('"$ref": "#', '"$ref": "#/$defs/tool')
        return self._rule(as_json(json.loads(written), self._function.strict))

    def _gemma(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._named:
            name = self._named[key] = f"{self._prefix}_value_{len(self._named)}"
            options = [self._gemma_type(one) for one in alternatives(schema, self._root)]
            self.rules.append(f"{name}: {self._any(options)}")
        return self._named[key]

    def _gemma_type(self, schema: Schema) -> str:
        match schema["type"]:
            case "string":
                return self._string(schema, GEMMA.quote, GEMMA.quote)
            case "object" | "array" if values := listed(schema):
                return self._any([text(_in_gemma(value)) for value in values])
            case "object":
                return self._object(schema, GEMMA)
            case "array":
                self._check(schema)
                item, least = self._gemma(schema.get("items")), part(schema, "minItems", int)
                if (most := schema.get("maxItems")) == 0:
                    return '"[" "]"'
                more = f"{{{max(least - 1, 0)},{most - 1 if isinstance(most, int) else ''}}}"
                items = item if most == 1 else f'{item} ("," {item}){more}'
                return f'"[" ({items}){"" if least else "?"} "]"'
            case _:
                return self._json(schema)

    def _string(self, schema: Schema, before: str, after: str) -> str:
        """The rule for a string. It has no escapes, so it cannot hold the tag that ends it."""
        if values := [value for value in listed(schema) if isinstance(value, str)]:
            return self._rule(" | ".join(text(before + value + after) for value in values), terminal=True)
        limits = []
        if known := _STRING_FORMATS.get(part(schema, "format", str)):
            limits.append(pattern(known))
        self._check({keyword: value for keyword, value in schema.items() if keyword != "format" or not known})
        if "minLength" in schema or "maxLength" in schema:
            most = part(schema, "maxLength", int) if "maxLength" in schema else ""
            limits.append(f"/(?s:.){{{part(schema, 'minLength', int)},{most}}}/")
        wanted = part(schema, "pattern", str)
        if wanted and (self._function.strict or not re.search(r"\(\?<?[=!]|\\[1-9bB]", wanted)):  # not in llguidance
            limits.append(pattern(_anywhere(wanted)))
        body = " & ".join([*(limits or ["ANY"]), f"~(ANY {text(after.strip())} ANY)"])
        return self._rule(f"{text(before)} ({body}) {text(after if limits else after.lstrip())}", terminal=True)


def _anywhere(regex: str) -> str:
    """A schema's pattern may match any part of a string, unless it is anchored."""
    branches, depth = [""], 0
    for piece in re.findall(r"\\.|\[(?:\\.|[^\]\\])*]|.", regex, re.DOTALL):
        depth += (piece == "(") - (piece == ")")
        branches[-1:] = [branches[-1], ""] if piece == "|" and not depth else [branches[-1] + piece]
    opened = (branch[1:] if branch.startswith("^") else f"(?s:.*){branch}" for branch in branches)
    return "|".join(branch[:-1] if re.search(r"(?<!\\)\$\Z", branch) else f"{branch}(?s:.*)" for branch in opened)


def _in_gemma(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_in_gemma, value))}]"
    return GEMMA.quote + value + GEMMA.quote if isinstance(value, str) else json.dumps(value)
