"""The model behind the routes: it turns a request into generations. Any thread may do so."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from launcher.engine.adapters import BASE
from launcher.engine.runtime import Runtime
from launcher.engine.sequences import Generation, derive
from launcher.server.choices import ChatChoice, TextChoice
from launcher.server.errors import ApiError
from launcher.server.grammar import calling, grammar
from launcher.server.replies import Reply
from launcher.server.requests import Chat, Completion, Conversation, Detokenize, Generating, Tokenize
from launcher.settings import Config, Sampling
from launcher.settings.server import NO_LIMIT
from launcher.text.answer import AnswerReader
from launcher.text.dialect import Dialect
from launcher.text.tokenizer import TooLong
from models.errors import UserError

_COMPLETION_TOKENS = 16  # OpenAI's default
MOST_ALTERNATIVES = 1 << 22  # that one request may collect, at about 100 bytes each
_OUR_VARIABLES = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}


@contextmanager
def _within_context(param: str) -> Iterator[None]:
    try:
        yield
    except TooLong as error:
        raise ApiError(400, str(error), param, "context_length_exceeded") from None


class Model:
    def __init__(self, runtime: Runtime, config: Config) -> None:
        self._runtime, self._defaults, self._tokenizer = runtime, config.sampling, runtime.tokenizer
        self._dialect = Dialect(runtime.tokenizer)
        adapters, file = runtime.loaded.adapters, runtime.loaded.job.path.name
        name = config.model if config.model.startswith("hf:") else re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", file)
        self._name = f"{name}-base" if name in adapters else name
        self._adapters = {self._name: BASE, **adapters}
        card = {"object": "model", "created": int(time.time()), "owned_by": "ggufrun", "max_model_len": runtime.context}
        self.cards = {name: {"id": name, **card} for name in self._adapters}

    def unknown(self, name: str | None) -> ApiError:
        cause = "The request names no model" if name is None else f"The model {name!r} does not exist"
        return ApiError(404, f"{cause}. Use one of: {', '.join(self.cards)}.", "model", "model_not_found")

    def chat(self, request: Chat) -> Reply:
        name = self._chosen(request)
        with _within_context("messages"):
            prompt = self._chat_prompt(request, request.tool_choice != "none", self._runtime.context)
        thinking, calls = self._dialect.thinking(prompt), calling(request, self._dialect.tools)
        source = grammar(request, thinking, calls)
        options = {"top_logprobs": request.top_logprobs, "grammar": source and self._runtime.grammars.lark(source)}
        tools = (calls.format, [function.name for function in calls.functions]) if calls else ()
        choices = [
            ChatChoice(index, generation, self._tokenizer, request.logprobs, AnswerReader(thinking, *tools))
            for index, generation in enumerate(self._generations(request, name, [prompt], **options))
        ]
        return Reply(request, name, choices)

    def complete(self, request: Completion) -> Reply:
        name = self._chosen(request)
        encode = partial(self._tokenizer.encode, context=self._runtime.context)
        with _within_context("prompt"):
            prompts = [encode(p) if isinstance(p, str) else self._known(p, "prompt") for p in request.prompt]
        texts = [prompt if isinstance(prompt, str) else None for prompt in request.prompt]
        logprobs = request.logprobs is not None
        options = {"top_logprobs": request.logprobs or 0, "score_prompt": request.echo and logprobs}
        choices = [
            TextChoice(index, generation, self._tokenizer, logprobs, texts[index // request.n], request.echo)
            for index, generation in enumerate(self._generations(request, name, prompts, **options))
        ]
        return Reply(request, name, choices)

    def tokenize(self, request: Tokenize) -> dict[str, Any]:
        if request.messages:
            tokens = self._chat_prompt(request, with_tools=True)
        else:
            ends = request.content is None if request.add_special_tokens is None else request.add_special_tokens
            tokens = self._tokenizer.encode(request.prompt or request.content or "", ends)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._runtime.context}

    def detokenize(self, request: Detokenize) -> dict[str, Any]:
        return dict.fromkeys(("prompt", "content"), self._tokenizer.decode(self._known(request.tokens, "tokens")))

    def _chosen(self, request: Generating) -> str:
        """Many clients send a name of their own. That is harmless unless it may be a mistyped adapter's."""
        if request.model is not None and request.model in self._adapters:
            return request.model
        if len(self._adapters) > 1:
            raise self.unknown(request.model)
        return self._name

    def _chat_prompt(self, request: Conversation, with_tools: bool, context: int | None = None) -> list[int]:
        tools = [tool.model_dump(exclude_unset=True) for tool in request.tools if with_tools]
        if tools and self._dialect.tools is None:
            message = "This model's chat template has no tool calls in the Qwen, Llama 3 or DeepSeek format."
            raise ApiError(400, f"{message} Leave out tools.", "tools", "unsupported_parameter")
        for name, value in request.chat_template_kwargs.items():
            if name in _OUR_VARIABLES or not self._dialect.honours(name, value):
                message = f"This model's chat template has no option {name[:100]!r}. Leave it out."
                raise ApiError(400, message, "chat_template_kwargs", "unsupported_parameter")
        messages = [message.for_template() for message in request.messages]
        return self._dialect.prompt(messages, tools, request.chat_template_kwargs, context)

    def _known(self, tokens: list[int], param: str) -> list[int]:
        if (largest := max(tokens, default=0)) >= (count := self._runtime.vocabulary):
            raise ApiError(400, f"The token id {largest} is out of range. This model's are 0 to {count - 1}.", param)
        return tokens

    def _generations(
        self, request: Generating, name: str, prompts: list[list[int]], **options: Any
    ) -> list[Generation]:
        sampling, adapter = self._sampling(request), self._adapters[name]
        echoed = sum(map(len, prompts)) if options.get("score_prompt") else 0
        tokens = request.n * (echoed + len(prompts) * min(sampling.max_tokens, self._runtime.context))
        if tokens * options["top_logprobs"] > MOST_ALTERNATIVES:
            message = f"The request could collect more than {MOST_ALTERNATIVES} alternative tokens."
            raise ApiError(400, f"{message} Lower n, max_tokens or the number of log-probabilities.", "max_tokens")
        seed = sampling.pick_seed()
        try:
            return [
                self._runtime.generation(None, ids, sampling, derive(seed, row, sample, 0), adapter=adapter, **options)
                for row, ids in enumerate(prompts)
                for sample in range(request.n)
            ]
        except UserError as error:  # all but the prompt's length has been checked
            param = "messages" if isinstance(request, Chat) else "prompt"
            raise ApiError(400, str(error), param, "context_length_exceeded" if all(prompts) else None) from None

    def _sampling(self, request: Generating) -> Sampling:
        given = request.model_dump(include=set(vars(self._defaults)), exclude_none=True)
        if isinstance(request, Completion) and self._defaults.max_tokens == NO_LIMIT:
            given.setdefault("max_tokens", _COMPLETION_TOKENS)
        if request.top_k == -1:  # vLLM's way to keep all
            given["top_k"] = 0
        if request.top_p == 0:
            given |= {"top_p": 1.0, "temperature": 0.0}
        if request.logit_bias is not None:
            given["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
            self._known(list(given["logit_bias"]), "logit_bias")
        return replace(self._defaults, **given)
