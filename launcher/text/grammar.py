"""Structured output and tool calls, as a grammar in llguidance's Lark."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from launcher.text.argument_grammar import ArgumentGrammar, as_json, pattern, text
from launcher.text.constraint import BadField, Constraint
from launcher.text.reasoning import PLAIN, Style, Thinking
from launcher.text.tools import Function, ToolFormat

MAX_CHARACTERS = 200_000  # of a user's own grammar


@dataclass(frozen=True)
class Calling:
    """The tools that an answer may call."""

    format: ToolFormat
    functions: list[Function]
    required: bool
    several: bool


def calling(constraint: Constraint, tools: Sequence[dict[str, Any]], format: ToolFormat | None) -> Calling | None:
    if constraint.tool_choice == "none" or (constraint.tool_choice == "auto" and not tools):
        return None
    given = [tool["function"] for tool in tools]
    functions = [Function(f["name"], f.get("parameters"), bool(f.get("strict"))) for f in given]
    functions = [f for f in functions if constraint.tool_names is None or f.name in constraint.tool_names]
    if not functions:
        raise BadField("tool_choice asks for a tool that is not in tools. Add it there.", "tool_choice")
    assert format is not None
    return Calling(format, functions, constraint.tool_choice == "required", constraint.parallel_tool_calls)


def grammar(
    constraint: Constraint, style: Style = PLAIN, thinking: Thinking = Thinking.NO, calls: Calling | None = None
) -> str | None:
    """The grammar of a whole answer, reasoning included, or None if nothing constrains it."""
    opening = text(style.answer) + "?" * (bool(style.answer) and thinking is Thinking.NO)
    if calls is not None and calls.required:
        answer = "calls"
    elif (content := _content(constraint)) is not None:
        answer = f"{opening} ({content})"
        if calls is not None:  # only a marker can tell a call in bare JSON from the answer
            answer += f" | {text(calls.format.after_text if calls.format.envelope else '')} calls"
    elif calls is not None and (
        not calls.several or constraint.tool_names is not None or any(f.strict for f in calls.functions)
    ):
        answer = f"{opening} (TEXT{' | text_and_calls' * bool(calls.format.marker)})"
        answer += " | calls" * bool(calls.format.bare or style.answer)
    else:
        return None
    thought = f"thought {text(style.turn) or 'GAP?'}"
    before = {Thinking.NO: "", Thinking.MAY: f"({text(style.open)} {thought})?", Thinking.BEGUN: thought}
    rules = [f"start: {before[thinking]} ({answer})", "ANY: /(?s:.*)/"]
    if thinking is not Thinking.NO:
        rules += [f"thought[lazy]: ANY {text(style.close)}", r"GAP: /\n{1,2}/"]
    return "\n".join(rules + (_calls(calls, style.open if thinking is Thinking.MAY else "") if calls else []))


def _content(constraint: Constraint) -> str | None:
    if constraint.schema is not None:
        return as_json(constraint.schema, strict=True)
    if constraint.regex is not None:
        return pattern(constraint.regex) if constraint.regex else ""
    if constraint.choice is not None:
        if not constraint.choice:
            raise BadField("The list of choices is empty. Give at least one.", "structured_outputs")
        return " | ".join(map(text, constraint.choice))
    return None if constraint.grammar is None else f"%lark {{\n{_lark(constraint.grammar)}\n}}"


def _lark(source: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    if len(source) > MAX_CHARACTERS:
        raise BadField(f"The grammar has more than {MAX_CHARACTERS} characters. Shorten it.", "grammar")
    try:
        return any_to_lark(source)
    except Exception as error:  # the converter raises the base class
        cause = str(error)[:300].rstrip(".")
        raise BadField(f"The grammar is neither GBNF nor Lark: {cause}. Correct it.", "grammar") from None


def _calls(calls: Calling, reasoning: str) -> list[str]:
    """The lexer takes the longest match and never goes back. So the texts that may come next at any place are joined
    up to where they differ, and free text must not start as something else does."""
    format, rules = calls.format, []
    before_name, after_name = (format.head + format.envelope).split("{name}")
    for index, function in enumerate(calls.functions):
        arguments = ArgumentGrammar(function, format.notation, f"tool{index}")
        rules += [f"tool{index}: {arguments.start} {text(format.closing)}", *arguments.rules]

    def call(start: str) -> str:
        heads = (_with_id(start + function.name + after_name) for function in calls.functions)
        return f"({' | '.join(f'{head} tool{index}' for index, head in enumerate(heads))})"

    more = f"{call(format.between + before_name)}*" if calls.several and format.between is not None else ""
    opening = format.begin + before_name
    gaps = ("", "\n", "\n\n") if format.bare and not format.envelope else ("",)  # after reasoning, as in GAP

    starts = [text(reasoning)] if reasoning else []
    for bare in (one for one in (format, *format.also) if one.bare):
        named = (text(bare.opening.replace("{name}", function.name)) for function in calls.functions)
        starts += ['"{"'] if bare.envelope else named
    free = [f"~(/\\s*/ {start} ANY)" for start in starts]
    free += [f"~(ANY {text(other.marker)} ANY)" for other in format.also if other.marker]
    return [
        f"calls: ({' | '.join(call(gap + opening) for gap in gaps)}) later_calls",
        f"text_and_calls: to_marker {call(opening.removeprefix(format.marker))} later_calls",
        f"to_marker[lazy]: TEXT {text(format.marker)}",
        f"TEXT: {' & '.join(['ANY', *free])}",
        f"later_calls: {more} {text(format.end)}",
        *rules,
    ]


def _with_id(literal: str) -> str:
    return " /[a-zA-Z0-9_]{1,32}/ ".join(map(text, literal.split("{id}")))
