"""An assistant's text as it comes, sorted into reasoning, content and tool calls."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from launcher.text.arguments import Values, typed_json
from launcher.text.events import Arguments, CallStart, Content, Event, Reasoning, joined
from launcher.text.reasoning import Style, Thinking
from launcher.text.scanner import GAP, Malformed, Reads, Scanner, loosely, with_fields
from launcher.text.tools import JSON, Function, ToolFormat

_NAME_KEYS, _ARGUMENT_KEYS, _OTHER_KEYS = ("name", "tool_name"), ("arguments", "parameters"), ("type", "id")
_NOTHING = "(?!)"


class AnswerReader:
    """The events do not depend on how the text is cut, apart from where their pieces are.

    White space around reasoning and calls belongs to the format, and is dropped. A call begins once its name is known.
    What breaks the format before that is content. What breaks it later leaves the call's arguments unfinished.
    """

    def __init__(
        self,
        style: Style,
        thinking: Thinking,
        format: ToolFormat | None = None,
        functions: Sequence[Function] = (),
        continued: bool = False,
    ) -> None:
        """`continued` says that the prompt ends within the answer's text, so white space at the start counts."""
        self._style, self._formats = style, [format, *format.also] if format else []
        self._parameters = {function.name: function.parameters or {} for function in functions}
        self._scanner, self._events = Scanner(), list[Event]()
        self._space = ""  # held back, since it may turn out to end its part
        self._fresh = thinking is Thinking.BEGUN and not continued  # a part has begun, and has had no text
        self._said: set[type] = set()
        self._calls = 0
        self._parser = self._answer(thinking)

    def push(self, text: str, last: bool = False) -> list[Event]:
        self._scanner.feed(text, last)
        next(self._parser, None)
        events, self._events = self._events, []
        return joined(events)

    def _answer(self, thinking: Thinking) -> Reads[None]:
        scanner, style = self._scanner, self._style
        opens = thinking is not Thinking.NO and (yield from scanner.match(GAP + loosely(style.open)))
        if opens or thinking is Thinking.BEGUN:
            self._fresh |= bool(opens)
            yield from self._reasoning()
        if style.answer:
            yield from scanner.match(re.escape(style.answer))
        for format in self._formats:
            if format.bare:
                yield from self._calls_in(format, GAP + _first_head(format))

        marked = {_first_head(f, f.after_text): f for f in self._formats if f.marker}
        framing = "|".join(map(re.escape, filter(None, [style.turn, *style.framing]))) or _NOTHING
        framing += f"|{re.escape(style.answer)}" * bool(style.turn)
        again = re.escape(style.open) if style.turn else _NOTHING
        stops = "|".join(pattern for pattern in (*marked, framing, again) if pattern != _NOTHING)
        while (yield from scanner.before(stops or r"\Z\0", self._content)):
            if (yield from scanner.match(framing)):
                self._new_part()
            elif (yield from scanner.match(again)):
                self._new_part()
                yield from self._reasoning()
            else:
                for pattern, format in marked.items():
                    if (yield from self._calls_in(format, pattern)):
                        break
                else:
                    self._content((yield from scanner.expect("(?s:.)"))[0])
        if self._space and not self._calls:
            self._events.append(Content(self._space))

    def _reasoning(self) -> Reads[None]:
        close = re.escape(self._style.close)
        yield from self._scanner.before(close, lambda text: self._text(Reasoning, text))
        yield from self._scanner.match(close)
        self._new_part()

    def _content(self, text: str) -> None:
        self._text(Content, text)
        if self._space and not self._formats:
            self._events.append(Content(self._space))
            self._space = ""

    def _text(self, kind: type[Reasoning | Content], text: str) -> None:
        if self._fresh:
            if not (text := text.lstrip()):
                return
            self._fresh, self._space = False, "\n" * (kind in self._said)
        if solid := text.rstrip():
            self._events.append(kind(self._space + solid))
            self._said.add(kind)
            self._space = ""
        self._space += text[len(solid) :]

    def _new_part(self) -> None:
        self._fresh, self._space = True, ""

    def _calls_in(self, format: ToolFormat, first: str) -> Reads[bool]:
        """Reads the calls that come next, and says whether there were any."""
        count, head = self._calls, first
        with suppress(Malformed):
            while (yield from self._call(format, head)):
                yield from self._skip(format.tail)
                head = rf"{GAP}(?:[,;]|{loosely(format.between or ',')})?{GAP}{_head(format)}"
            if self._calls > count:
                yield from self._skip(format.end)
        return self._calls > count

    def _call(self, format: ToolFormat, head: str) -> Reads[bool]:
        count = self._calls
        self._scanner.mark()
        try:
            found = yield from self._scanner.expect(head)
            if format.envelope:
                yield from self._envelope(format)
            else:
                yield from self._values.arguments(format.notation, self._begin(format, found["name"]))
        except Malformed:
            if self._calls > count:
                raise
            self._scanner.rewind()
        return self._calls > count

    def _envelope(self, format: ToolFormat) -> Reads[None]:
        """Arguments stream if the name has come before them, as is usual."""
        scanner, values = self._scanner, self._values
        name, arguments, streamed = None, None, False
        yield from scanner.expect(GAP + r"\{")
        while not (yield from scanner.match(rf"{GAP},?{GAP}\}}")):
            if streamed and not (yield from scanner.peek(f"{GAP},")):  # models forget the last brace
                return
            key = yield from values.key()
            if key in _ARGUMENT_KEYS and name is not None and not streamed and (yield from scanner.peek(GAP + r"\{")):
                yield from values.arguments(JSON, self._begin(format, name))
                streamed = True
            elif format.bare and not streamed and key not in (*_NAME_KEYS, *_ARGUMENT_KEYS, *_OTHER_KEYS):
                raise Malformed  # an ordinary answer in JSON, which is not held back any longer
            else:
                value = yield from values.whole()
                name = value if key in _NAME_KEYS else name
                arguments = value if key in _ARGUMENT_KEYS else arguments
        if not streamed:
            written = arguments if isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)
            if not (written := typed_json(written, frozenset({"object"}))).startswith("{"):
                raise Malformed
            self._begin(format, name)
            self._events.append(Arguments(written))

    def _begin(self, format: ToolFormat, name: object) -> dict[str, object]:
        """Gives the schema of the arguments."""
        if not isinstance(name, str) or not name or (format.bare and name not in self._parameters):
            raise Malformed
        self._scanner.forget()
        self._new_part()
        self._events.append(CallStart(name))
        self._calls += 1
        return self._parameters.get(name, {})

    def _skip(self, text: str) -> Reads[None]:
        """Models leave out some of the tags that end a call."""
        for word in re.findall(r"<[^<>]*>|[^<\s]+", text):
            yield from self._scanner.match(GAP + re.escape(word))

    @property
    def _values(self) -> Values:
        return Values(self._scanner, lambda text: self._events.append(Arguments(text)))


def _head(format: ToolFormat) -> str:
    """It matches only before the start of arguments, so that prose which names a marker is no call."""
    notation = format.notation
    start = loosely(notation.open) or f"{loosely(notation.before_key)}|{loosely(notation.close)}"
    return f"{with_fields(format.reads) or loosely(format.head)}(?P<stop>){GAP}(?:{start})"


def _first_head(format: ToolFormat, marker: str = "") -> str:
    return GAP.join([*filter(None, map(loosely, (marker, format.begin))), _head(format)])
