"""The model behind the routes, under the names that clients ask for. Any thread may use it."""

import re
import time
from datetime import UTC, datetime
from typing import Any

from launcher.engine.adapters import BASE
from launcher.engine.runtime import Runtime
from launcher.requests.pooling import Pooler
from launcher.requests.prepare import Preparer, checked_ids
from launcher.requests.request import Conversation
from launcher.server.errors import ApiError
from launcher.server.protocols.base import Generating
from launcher.server.protocols.tokens import Detokenize, Tokenize
from launcher.settings import Config
from launcher.text.constraint import Constraint


class Model:
    def __init__(self, runtime: Runtime, config: Config) -> None:
        self.runtime, self.defaults, self._tokenizer = runtime, config.sampling, runtime.tokenizer
        self.preparer, self.pooler = Preparer(runtime, config.sampling), Pooler(runtime)
        adapters, file = runtime.adapters, runtime.job.path.name
        name = config.model if config.model.startswith("hf:") else re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", file)
        self._name = f"{name}-base" if name in adapters else name
        self.adapters = {self._name: BASE, **adapters}
        self._created = int(time.time())

    def describe(self, name: str, for_anthropic: bool) -> dict[str, Any]:
        """An entry of /v1/models."""
        if name not in self.adapters:
            raise self._unknown(name)
        context = self.runtime.context
        if for_anthropic:
            created = datetime.fromtimestamp(self._created, UTC).isoformat()
            own = {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}
            return {"id": name, **own, "max_input_tokens": context}
        own = {"object": "model", "owned_by": "ggufrun"}
        return {"id": name, **own, "created": self._created, "max_model_len": context}

    def chosen(self, name: str | None) -> str:
        """The model or adapter that answers. Clients send any name, so it is checked only where there are adapters."""
        if name is not None and name in self.adapters:
            return name
        if len(self.adapters) > 1:
            raise self._unknown(name)
        return self._name

    def status(self) -> dict[str, Any]:
        mapping, counts = self.runtime.mapping, self.runtime.loop.counts()
        ranks = self.runtime.executor.latest_figures()
        return {
            "models": list(self.adapters),
            "mapping": {"pp_size": mapping.pp_size, "tp_size": mapping.tp_size, "dp_size": mapping.dp_size},
            "ranks": [r | {"replica": mapping.replica(r["rank"]), "stage": mapping.stage(r["rank"])} for r in ranks],
            "running": counts.running,
            "waiting": counts.waiting,
            "cache_used": counts.pages_used / max(counts.pages, 1),
        }

    def count_tokens(self, body: Generating) -> dict[str, Any]:
        request = body.request(self.defaults)
        assert isinstance(request.prompt, Conversation)
        return {"input_tokens": len(self.preparer.chat_prompt(request.prompt, request.constraint).ids)}

    def tokenize(self, body: Tokenize) -> dict[str, Any]:
        if body.messages:
            tokens = self.preparer.chat_prompt(body.conversation(), Constraint()).ids
        else:
            ends = body.content is None if body.add_special_tokens is None else body.add_special_tokens
            tokens = self._tokenizer.encode(body.prompt or body.content or "", ends)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self.runtime.context}

    def detokenize(self, body: Detokenize) -> dict[str, Any]:
        text = self._tokenizer.decode(checked_ids(body.tokens, self.runtime.vocabulary, "tokens"))
        return {"prompt": text, "content": text}

    def _unknown(self, name: str | None) -> ApiError:
        cause = "The request names no model" if name is None else f"The model {name[:100]!r} does not exist"
        return ApiError(404, f"{cause}. Use one of: {', '.join(self.adapters)}.", "model", "model_not_found")
