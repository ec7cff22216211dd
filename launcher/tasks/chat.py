"""A conversation in the terminal. Answers go to standard output; reasoning, speed and notices to standard error."""

import sys
import time
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.output import create_output
from rich.console import Console

from launcher.ending import held_interrupt
from launcher.engine.runtime import Runtime
from launcher.engine.sequences import Generation, derive
from launcher.runs.paths import Paths
from launcher.runs.running import running
from launcher.settings import Config, Sampling
from launcher.text.answer import AnswerReader
from launcher.text.dialect import ChatPrompt, Dialect
from launcher.text.events import Content, Event, Reasoning
from launcher.text.history import Turn
from models.errors import BadModelFile, UserError

_HELP = "/system TEXT sets the system message, /clear forgets the conversation, /exit or Ctrl-D ends it."
# A terminal would obey these.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")})


def run(config: Config) -> int:
    with running(config, Paths(config)) as runtime:
        chat = _Chat(runtime, config.sampling)
        if sys.stdin.isatty():
            chat.note(f"{_HELP} Ctrl-C stops an answer.")
        if config.prompt is not None:
            chat.ask(config.prompt)
        for line in filter(None, map(str.strip, _terminal_lines() if sys.stdin.isatty() else _piped_lines())):
            if line in ("/exit", "/quit"):
                break
            chat.handle(line)
    return int(chat.failed and not sys.stdin.isatty())


def _terminal_lines() -> Iterator[str]:
    session: PromptSession[str] = PromptSession("> ", output=create_output(sys.stderr))
    while True:
        try:
            yield session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not session.default_buffer.text:  # else it only drops the line
                raise


def _piped_lines() -> Iterator[str]:
    return (line.decode("utf-8-sig", errors="surrogateescape") for line in sys.stdin.buffer)


class _Chat:
    def __init__(self, runtime: Runtime, sampling: Sampling) -> None:
        self._runtime, self._sampling, self._dialect = runtime, sampling, Dialect(runtime.tokenizer)
        self._seed = sampling.pick_seed()
        self._system: list[Turn] = []
        self._turns: list[Turn] = []
        self._answers, self._in_reasoning = 0, False
        self._console = Console(stderr=True, style="dim", markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.failed = False

    def note(self, text: str, end: str = "\n") -> None:
        self._console.print(text.translate(_CONTROLS), end=end)

    def handle(self, line: str) -> None:
        match line.split(maxsplit=1):
            case ["/help"]:
                self.note(_HELP)
            case ["/clear"]:
                self._turns = []
            case ["/system", *text]:
                self._system = [{"role": "system", "content": content} for content in text]
            case [word] if word[0] == "/" and word[1:].isalpha():
                self.note(f"{word} is not a command. {_HELP}")
            case _:
                self.ask(line)

    def ask(self, text: str) -> None:
        try:
            turns, prompt = self._fitted([*self._turns, {"role": "user", "content": text}])
            seed = derive(self._seed, self._answers, 0, 0)
            generation = self._runtime.generation(0, prompt.ids, self._sampling, seed, adapter=self._runtime.adapter)
        except BadModelFile:
            raise
        except UserError as error:
            return self._fail(str(error))
        # A step that fails ends the chat, since the ranks may be gone.
        answer = self._answer(generation, prompt.reader())
        if generation.error is not None:
            return self._fail(generation.error)
        if forgotten := (len(self._turns) + 1 - len(turns)) // 2:
            self.note(f"The context is full, so the oldest {forgotten} of the exchanges are forgotten.")
        self._turns = [*turns, {"role": "assistant", "content": answer}]
        self._answers += 1

    def _fail(self, error: str) -> None:
        self.note(f"error: {error}")
        self.failed = True

    def _fitted(self, turns: list[Turn]) -> tuple[list[Turn], ChatPrompt]:
        """The latest turns that leave room for an answer, and their prompt."""
        context = self._runtime.context
        most = context - min(self._sampling.max_tokens, context // 4)
        while len((prompt := self._dialect.chat(self._system + turns, [], {})).ids) > most and len(turns) > 1:
            turns = turns[2:]
        return turns, prompt

    def _answer(self, generation: Generation, reader: AnswerReader) -> str:
        content = ""
        loop, start = self._runtime.loop, time.perf_counter()
        first, early, shown = start, 0, 0
        loop.add(generation)
        with held_interrupt() as interrupted:
            while not generation.finished:
                loop.step()
                if interrupted():
                    loop.remove(generation)
                if not early:
                    first, early = time.perf_counter(), len(generation.token_ids)
                events = reader.push("".join(generation.pieces[shown:]), last=generation.finished)
                shown, content = len(generation.pieces), content + self._show(events, generation.finished)
        print(flush=True)
        if generation.error is None:
            self.note(_speed(generation, first - start, shown - early, time.perf_counter() - first))
        return content

    def _show(self, events: list[Event], last: bool) -> str:
        """Prints the events, and returns their content."""
        content = "".join(event.text for event in events if isinstance(event, Content))
        if reasoning := "".join(event.text for event in events if isinstance(event, Reasoning)):
            self.note(reasoning, end="")
            self._in_reasoning = True
        if self._in_reasoning and (content or last):
            self.note("\n")
            self._in_reasoning = False
        print(content.translate(_CONTROLS) if sys.stdout.isatty() else content, end="", flush=True)
        return content


def _speed(generation: Generation, first_s: float, later: int, later_s: float) -> str:
    """The time to the first token is the prompt's, and the rate is that of the tokens after it."""
    rate = later / later_s if later else len(generation.token_ids) / first_s
    ending = {"length": "; cut off at sampling.max_tokens or the context's end", None: "; stopped"}
    return (
        f"[{len(generation.token_ids)} tokens, {rate:.1f} tokens/s; prompt of {len(generation.prompt_ids)} "
        f"({generation.cached_tokens} cached) in {first_s:.2f} s{ending.get(generation.finish_reason, '')}]"
    )
