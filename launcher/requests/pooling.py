"""From texts to the sequences that embed or rerank them. Any thread may do this."""

from collections.abc import Iterable, Sequence
from functools import cached_property

from launcher.engine.adapters import Adapter
from launcher.engine.pooling import Classifier, embedding_pooling
from launcher.engine.runtime import Runtime
from launcher.engine.sequences import Embedding, Pooling
from launcher.requests.prepare import checked_ids
from launcher.text.constraint import BadField
from launcher.text.tokenizer import TooLong
from models.errors import UserError

MOST_TOKENS = 1 << 21  # in one request. A reranker's query is repeated for each document


class Pooler:
    """Checks and tokenizes inputs. A user's mistake raises `BadField`, `TooLong` or another `UserError`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._tokenizer, self._family = runtime, runtime.tokenizer, runtime.family
        self.width = self._family.width

    @cached_property
    def classifier(self) -> Classifier:
        return Classifier(self._family)

    def embeddings(self, inputs: Sequence[str | list[int]], ends: bool, adapter: Adapter) -> list[Embedding]:
        """With `ends`, a text gets BOS and EOS where the file asks for them."""
        try:
            pooling = embedding_pooling(self._family)
        except UserError as error:
            raise BadField(str(error), "model") from None

        def encode(given: str | list[int]) -> list[int]:
            if isinstance(given, str):
                return self._tokenizer.encode(given, ends, self._runtime.context)
            return checked_ids(given, self._runtime.vocabulary, "input")

        return self._sequences(map(encode, inputs), pooling, adapter, "input")

    def pairs(self, query: str, documents: Sequence[str], adapter: Adapter) -> list[Embedding]:
        try:
            self.classifier  # noqa: B018 (reading it is the check)
        except UserError as error:
            raise BadField(str(error), "model") from None
        prompts = (self._tokenizer.encode_pair(query, document, self._runtime.context) for document in documents)
        return self._sequences(prompts, "last", adapter, "documents")

    def _sequences(
        self, prompts: Iterable[list[int]], pooling: Pooling, adapter: Adapter, field: str
    ) -> list[Embedding]:
        sequences, tokens = [], 0
        for index, ids in enumerate(prompts):
            if (tokens := tokens + len(ids)) > MOST_TOKENS:
                raise BadField(f"The request has more than {MOST_TOKENS} tokens in all. Split it.", field)
            try:
                sequences.append(self._runtime.embedding(index, ids, pooling, adapter=adapter))
            except UserError as error:
                message = f"{field}[{index}]: {error}"
                raise (TooLong(message) if ids else BadField(message, field)) from None
        return sequences
