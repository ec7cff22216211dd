"""How each family of models sets off its reasoning from its answer."""

from dataclasses import dataclass
from enum import Enum, auto


class Thinking(Enum):
    """Whether the model will not reason, may begin to, or has begun to in the prompt."""

    NO = auto()
    MAY = auto()
    BEGUN = auto()


@dataclass(frozen=True)
class Style:
    """An answer is `open` REASONING `close` `turn`, then tool calls or `answer` CONTENT."""

    open: str = ""
    close: str = ""
    turn: str = ""  # where each part is a message of its own: what starts the next one
    answer: str = ""
    framing: tuple[str, ...] = ()  # more that may stand around content, and is no part of it
    sign: str = ""  # what shows that a template has this style, if its markers do not

    @property
    def texts(self) -> list[str]:
        return [self.open, self.close, self.turn, self.answer, *self.framing]

    def is_in(self, template: str) -> bool:
        return self.sign in template if self.sign else self.open in template or self.close in template

    def after(self, prompt: str) -> Thinking:
        end = prompt.rstrip()
        if not self.open or end.endswith(self.close):
            return Thinking.NO
        return Thinking.BEGUN if end.endswith(self.open.rstrip()) else Thinking.MAY

    def within(self, answer: str) -> Thinking:
        """Whether an answer that starts so is still inside its reasoning."""
        is_open = self.open and answer.lstrip().startswith(self.open.rstrip()) and self.close not in answer
        return Thinking.BEGUN if is_open else Thinking.NO


PLAIN = Style()
THINK = Style("<think>", "</think>")
HARMONY = Style(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    turn="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    framing=("<|end|>", "<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    sign="<|channel|>",
)
STYLES = (
    HARMONY,
    Style("<|think|>", "<|end|>", "<|begin|>assistant", "<|content|>", ("<|end|>",), sign="assistant<|think|>"),
    Style("<|channel>thought\n", "<channel|>"),
    Style("[THINK]", "[/THINK]"),
    Style("<seed:think>", "</seed:think>"),
    Style("<mm:think>", "</mm:think>"),
    Style("<think:opensource>", "</think:opensource>"),
    Style(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        framing=("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>"),
    ),
    Style("Here are my reasoning steps:\n", "[BEGIN FINAL RESPONSE]", framing=("[END FINAL RESPONSE]",)),
    Style(answer="all\n", framing=(">>>all\n",), sign=">>>all"),
    THINK,
)
