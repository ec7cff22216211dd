"""What a model's chat template expects of a conversation, and what its answers look like."""

import re
import reprlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from launcher.text import history
from launcher.text.answer import AnswerReader
from launcher.text.constraint import BadField, Constraint
from launcher.text.grammar import calling, grammar
from launcher.text.history import Turn
from launcher.text.messages import Message
from launcher.text.omissions import omissions
from launcher.text.probe import Probe
from launcher.text.reasoning import PLAIN, STYLES, Style, Thinking
from launcher.text.specials import WithOwnEnd
from launcher.text.template import Rejected
from launcher.text.tokenizer import CUT, Tokenizer
from launcher.text.tools import ToolFormat
from models.errors import UserError

_FREE = Constraint()
_TAIL = 48  # tokens, which hold a marker even if it is spelt in bytes
_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    grammar: str | None  # in llguidance's Lark; None where the answer is free
    reader: Callable[[], AnswerReader]  # makes one for each answer
    thinking: Thinking


class Dialect:
    """The one way from messages to a prompt, for rows, the chat, training and the server.

    Messages and tools are in OpenAI's form, as `Message.for_template` gives it. `options` go to the template.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @property
    def tools(self) -> ToolFormat | None:
        return self._probe.format

    @cached_property
    def style(self) -> Style:
        """Some templates never show reasoning, though the vocabulary has its markers."""
        template, encode = self._tokenizer.chat_template, partial(self._tokenizer.encode, ends=False)
        shown = (style for style in STYLES if style.is_in(template))
        spelt = (style for style in STYLES[::-1] if not style.sign and len(encode(style.close)) == 1)
        return next(shown, None) or next(spelt, PLAIN)

    @cached_property
    def _probe(self) -> Probe:
        return Probe(self._tokenizer, self.style)

    def honours(self, option: str, value: Any) -> bool:
        """Whether the template reads the option, or it only turns off reasoning that this model never does."""
        return self._reads(option) or (option in _SWITCHES and not (value or self.style.open))

    def _reads(self, variable: str) -> bool:
        return re.search(rf"\b{re.escape(variable)}\b", self._tokenizer.chat_template) is not None

    def names(self, word: str) -> bool:
        """Whether the template's code has this role or field, rather than its prose."""
        return re.search(rf"""[.'"]{re.escape(word)}\b""", self._tokenizer.chat_template) is not None

    def chat(
        self,
        messages: list[Turn],
        tools: list[dict[str, Any]],
        options: dict[str, Any],
        context: int | None = None,
        *,
        constraint: Constraint = _FREE,
        reasoning_effort: str | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> ChatPrompt:
        """The prompt, and how to constrain and read its answer."""
        tools = [] if constraint.tool_choice == "none" else tools
        if tools and self.tools is None:
            raise BadField(
                "This model's chat template has no tool calls in a format that can be read back. "
                "Leave out tools, or give another template with chat_template=FILE.",
                "tools",
            )
        calls = calling(constraint, tools, self.tools if tools else None)
        if continue_final_message and (messages[-1]["role"] != "assistant" or messages[-1].get("tool_calls")):
            raise BadField(
                "Only an assistant's message without tool calls can be continued. End the messages with one.",
                "continue_final_message",
            )
        options = self._effort(reasoning_effort) | options
        options |= {"add_generation_prompt": add_generation_prompt and not continue_final_message}
        ids, style = self.prompt(messages, tools, options, context, continue_final_message), self.style
        if continue_final_message:
            thinking = style.within(messages[-1]["content"])
        else:
            thinking = style.after(self._tokenizer.decode(ids[-_TAIL:]))
            if reasoning_effort == "none" and not options["enable_thinking"] and add_generation_prompt:
                ids, thinking = self._without_reasoning(ids, thinking)
        format, functions = (calls.format, calls.functions) if calls else (None, [])
        reader = partial(AnswerReader, style, thinking, format, functions, continue_final_message)
        return ChatPrompt(ids, grammar(constraint, style, thinking, calls), reader, thinking)

    def _effort(self, effort: str | None) -> dict[str, Any]:
        """The reasoning effort as template options, under each name that templates have for it."""
        if effort is None:
            return {}
        options: dict[str, Any] = dict.fromkeys(_SWITCHES, effort != "none")
        options |= {"thinking_budget": 0} if effort == "none" else {}
        if self._reads("reasoning_effort"):
            if self._probe.takes({"reasoning_effort": effort}):
                return options | {"reasoning_effort": effort}
            self._tokenizer.warn_once("The chat template refuses a request's reasoning_effort, so it uses its own.")
        return options

    def reasoning_end(self, thinking: Thinking, answer: list[int]) -> list[int]:
        """The tokens that would end the reasoning that `answer` has begun. There are none if it is not reasoning."""
        style, said = self.style, self._tokenizer.decode(answer)
        if style.within(style.open + said if thinking is Thinking.BEGUN else said) is Thinking.NO:
            return []
        return self._tokenizer.encode(style.close + style.turn, ends=False)

    def _without_reasoning(self, ids: list[int], thinking: Thinking) -> tuple[list[int], Thinking]:
        """For a template that has no switch, the prompt ends the reasoning itself."""
        style = self.style
        if thinking is Thinking.BEGUN:
            return ids + self._tokenizer.encode(style.close + (style.turn or "\n\n"), ends=False), Thinking.NO
        if thinking is Thinking.MAY and style.turn:
            return ids + self._tokenizer.encode(style.open + style.close + style.turn, ends=False), thinking
        return ids, thinking

    def prompt(
        self,
        messages: list[Turn],
        tools: list[dict[str, Any]],
        options: dict[str, Any],
        context: int | None = None,
        continued: bool = False,
    ) -> list[int]:
        """Every message reaches the prompt, or it fails. A lesser part that the template leaves out gets a warning."""
        last_calls = [] if options.get("add_generation_prompt", True) else messages[-1].get("tool_calls", [])
        if not all(history.is_whole(call["function"]["arguments"]) for call in last_calls):  # training would learn it
            raise UserError("The arguments of the last answer's tool call are not a JSON object. Correct them.")
        if not self._reads("developer"):
            messages = _developer_as_system(messages)
        if tools and not self._reads("tools"):
            messages = self._describe(tools, messages)
        if self._reads("description"):
            tools = list(map(history.with_every_field, tools))
        variables = options | {"tools": tools or None}
        try:
            return self._complete_prompt(messages, variables, context, continued)
        except Rejected:
            for reordered in history.stricter_orders(messages):
                with suppress(Rejected):
                    tokens = self._complete_prompt(reordered, variables, context, continued)
                    self._tokenizer.warn_once("The chat template refuses the order of messages, so some are joined.")
                    return tokens
            raise

    def _complete_prompt(
        self, messages: list[Turn], variables: dict[str, Any], context: int | None, continued: bool
    ) -> list[int]:
        def render(turns: list[Turn]) -> str:
            return self._tokenizer.render_chat(self._adapted(turns), **variables)

        while True:
            tokens = self._tokenizer.encode_chat(self._adapted(messages, continued), context, continued, **variables)
            omitted = omissions(messages, render)
            lost = {at for at, field in omitted if field == "content" and not messages[at].get("tool_calls")}
            if not lost:
                break
            messages = self._rescue(messages, lost)
        unread = {field for message in messages for field in message.keys() - Message.model_fields.keys()}
        for field in sorted({field for _, field in omitted} | {field for field in unread if not self.names(field)}):
            what = "the text beside a tool call" if field == "content" else f"the field {field!r} of a message"
            self._tokenizer.warn_once(f"The chat template leaves out {what}, so the model does not see it.")
        return tokens

    def _rescue(self, messages: list[Turn], lost: set[int]) -> list[Turn]:
        """Saves the messages that the template drops: a developer's becomes a system one, and that joins the user's."""
        if any(messages[at]["role"] == "developer" for at in lost):
            return _developer_as_system(messages)
        last_user = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=-1)
        kept, moved = list[Turn](), list[str]()
        for at, message in enumerate(messages):
            if at not in lost:
                if moved and message["role"] == "user":
                    message, moved = message | {"content": "\n\n".join([*moved, message["content"]])}, []
                kept.append(message)
            elif message["role"] == "system" and at < last_user:
                moved.append(message["content"])
            elif message["role"] == "system" and self._probe.shows_system:
                kept.append(message | {"role": "user"})
            else:
                raise UserError(
                    f"The chat template leaves out the {message['role'][:50]!r} message "
                    f"{reprlib.repr(message['content'])}. Give it another role or place, "
                    "or use another template with chat_template=FILE."
                )
        self._tokenizer.warn_once("The chat template leaves out a system message, so it starts the next user message.")
        return kept

    def _adapted(self, messages: list[Turn], continued: bool = False) -> list[Turn]:
        if any(message.get("tool_calls") for message in messages):
            if self.tools and self.tools.between is None:
                messages = list(history.one_call_a_turn(messages))
            messages = history.linked(messages, self.tools.call_id if self.tools else "")
            messages = [self._with_calls(message) if message.get("tool_calls") else message for message in messages]
        if continued:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + CUT}]
        if any(message.get("reasoning_content") for message in messages):
            messages = [history.with_reasoning_in(self._probe.reasoning_place, message) for message in messages]
        return messages

    def _with_calls(self, message: Turn) -> Turn:
        form, content, reasoning = self._probe.call_form, message["content"], message.get("reasoning_content")
        if not all(history.is_whole(call["function"]["arguments"]) for call in message["tool_calls"]):
            self._tokenizer.warn_once("The arguments of an earlier tool call are not a whole JSON object.")
        if content and reasoning and not self._probe.takes_both_texts:
            message = message | {"content": "", "reasoning_content": f"{reasoning}\n\n{content}"}
        elif content and not self._probe.takes_content:
            message = message | {"content": ""}
        return form.apply(message)

    def _describe(self, tools: list[dict[str, Any]], messages: list[Turn]) -> list[Turn]:
        """DeepSeek's templates show calls and their results, but leave the list of tools to the system message."""
        assert self.tools is not None
        text = history.described(tools)
        if messages[0]["role"] == "system":
            text, messages = f"{messages[0]['content']}\n\n{text}", messages[1:]
        example = self.tools.write("tool_name", self.tools.notation.write("parameter", "value"))
        return [{"role": "system", "content": WithOwnEnd(text, example)}, *messages]


def _developer_as_system(messages: list[Turn]) -> list[Turn]:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
