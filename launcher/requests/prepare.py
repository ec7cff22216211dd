"""From a request to the generations that answer it. Any thread may do this, and none of it steps the engine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from launcher.engine.adapters import Adapter
from launcher.engine.runtime import Runtime
from launcher.engine.sequences import Generation, ReasoningBudget, derive
from launcher.requests.answer import Answer, ChatChoice, Choice, RawChoice
from launcher.requests.ignored import ignore
from launcher.requests.request import Conversation, RawPrompts, Request
from launcher.settings import Sampling
from launcher.text.constraint import BadField, Constraint
from launcher.text.dialect import ChatPrompt, Dialect
from launcher.text.grammar import grammar
from launcher.text.reasoning import Thinking
from launcher.text.tokenizer import TooLong
from models.errors import UserError

MOST_ALTERNATIVES = 1 << 22  # that one request may collect, at about 100 bytes each
_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


@dataclass(frozen=True)
class Prepared:
    """A request that has been checked and tokenized. Its grammar is yet to be compiled, which can take seconds."""

    request: Request
    sampling: Sampling
    prompts: list[list[int]]
    grammar: str | None
    choice: Callable[[int, Generation], Choice]  # from a prompt's index and one of its generations
    budget: ReasoningBudget | None = None


def checked_ids(tokens: list[int], vocabulary: int, field: str) -> list[int]:
    if (bad := next((token for token in tokens if not 0 <= token < vocabulary), None)) is not None:
        raise BadField(f"The token id {bad} is out of range. This model's are 0 to {vocabulary - 1}.", field)
    return tokens


class Preparer:
    """Checks and tokenizes requests. A user's mistake raises `BadField`, `TooLong` or another `UserError`."""

    def __init__(self, runtime: Runtime, defaults: Sampling) -> None:
        self._runtime, self._tokenizer, self._defaults = runtime, runtime.tokenizer, defaults
        self._dialect = Dialect(runtime.tokenizer)

    def prepare(self, request: Request) -> Prepared:
        sampling = replace(self._defaults, **request.sampling)
        checked_ids(list(sampling.logit_bias), self._runtime.vocabulary, "logit_bias")
        checked_ids(sampling.stop_token_ids, self._runtime.vocabulary, "stop_token_ids")
        if isinstance(request.prompt, Conversation):
            return self._chat(request, request.prompt, sampling)
        return self._raw(request, request.prompt, sampling)

    def answer(self, prepared: Prepared, adapter: Adapter, first_index: int = 0, iteration: int = 0) -> Answer:
        """Compiles the grammar and makes the generations, for the caller to run. `first_index` is a row's number."""
        request, sampling, seed = prepared.request, prepared.sampling, prepared.sampling.pick_seed()
        compiled = None if prepared.grammar is None else self._runtime.grammars.lark(prepared.grammar)
        score_prompt = isinstance(request.prompt, RawPrompts) and request.prompt.echo and request.logprobs is not None

        def generation(row: int, sample: int) -> Generation:
            try:
                return self._runtime.generation(
                    None,
                    prepared.prompts[row],
                    sampling,
                    derive(seed, first_index + row, sample, iteration),
                    adapter=adapter,
                    top_logprobs=request.logprobs or 0,
                    score_prompt=score_prompt,
                    grammar=compiled,
                    budget=prepared.budget,
                )
            except UserError as error:  # all but the prompt's length has been checked
                raise (TooLong(str(error)) if prepared.prompts[row] else BadField(str(error), "prompt")) from None

        rows, samples = range(len(prepared.prompts)), range(request.n)
        return Answer([prepared.choice(row, generation(row, sample)) for row in rows for sample in samples], request.n)

    def chat_prompt(self, conversation: Conversation, constraint: Constraint, context: int | None = None) -> ChatPrompt:
        for name, value in conversation.template_options.items():
            if name in _OUR_VARIABLES:
                raise BadField(f"chat_template_kwargs cannot set {name}. Leave it out.", "chat_template_kwargs")
            if not self._dialect.honours(name, value):
                ignore("chat template option", name)
        return self._dialect.chat(
            conversation.messages,
            conversation.tools,
            conversation.template_options,
            context,
            constraint=constraint,
            reasoning_effort=conversation.reasoning_effort,
            continue_final_message=conversation.continue_final_message,
            add_generation_prompt=conversation.add_generation_prompt,
        )

    def _chat(self, request: Request, conversation: Conversation, sampling: Sampling) -> Prepared:
        chat = self.chat_prompt(conversation, request.constraint, self._runtime.context)
        self._check_alternatives(request, sampling, echoed=0)

        def choice(_: int, generation: Generation) -> Choice:
            logprobs, push = request.logprobs is not None, chat.reader().push
            return ChatChoice(generation, self._tokenizer, logprobs, push, conversation.free_text_tools)

        budget = None
        if request.reasoning_budget and chat.thinking is not Thinking.NO:
            budget = ReasoningBudget(request.reasoning_budget, partial(self._dialect.reasoning_end, chat.thinking))
        return Prepared(request, sampling, [chat.ids], chat.grammar, choice, budget)

    def _raw(self, request: Request, raw: RawPrompts, sampling: Sampling) -> Prepared:
        prompts = [self._encode(prompt, raw) for prompt in raw.prompts]
        self._check_alternatives(request, sampling, echoed=sum(map(len, prompts)) if raw.echo else 0)

        def choice(row: int, generation: Generation) -> Choice:
            prompt, logprobs = raw.prompts[row], request.logprobs is not None
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
            added_bos = isinstance(prompt, str) and raw.add_special_tokens and self._tokenizer.adds_bos
            return RawChoice(generation, self._tokenizer, logprobs, text, added_bos, raw.echo)

        return Prepared(request, sampling, prompts, grammar(request.constraint), choice)

    def _encode(self, prompt: str | list[int], raw: RawPrompts) -> list[int]:
        if raw.suffix is not None:
            if raw.echo or not isinstance(prompt, str):
                raise BadField("suffix needs a prompt that is text, and no echo.", "suffix")
            return self._tokenizer.encode_infill(prompt, raw.suffix, self._runtime.context)
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt, raw.add_special_tokens, self._runtime.context)
        return checked_ids(prompt, self._runtime.vocabulary, "prompt")

    def _check_alternatives(self, request: Request, sampling: Sampling, echoed: int) -> None:
        tokens = request.n * echoed + request.choices * min(sampling.max_tokens, self._runtime.context)
        if tokens * (request.logprobs or 0) > MOST_ALTERNATIVES:
            message = f"The request could collect more than {MOST_ALTERNATIVES} alternative tokens."
            raise BadField(f"{message} Lower n, max_tokens or the number of log-probabilities.", "max_tokens")
