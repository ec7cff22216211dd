"""The body of a reply, whole or as the chunks of a stream."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

from launcher.server.choices import Choice
from launcher.server.requests import Chat, Generating
from launcher.server.worker import Mark


class Reply:
    def __init__(self, request: Generating, model: str, choices: Sequence[Choice]) -> None:
        self.generations = [choice.generation for choice in choices]
        self._request, self._choices = request, choices
        if isinstance(request, Chat):
            prefix, kind = "chatcmpl", "chat.completion.chunk" if request.stream else "chat.completion"
        else:
            prefix, kind = "cmpl", "text_completion"
        id = f"{prefix}-{secrets.token_hex(12)}"
        self._head = {"id": id, "object": kind, "created": int(time.time()), "model": model}

    def whole(self, marks: list[Mark]) -> dict[str, Any]:
        choices = [choice.whole(mark) for choice, mark in zip(self._choices, marks, strict=True)]
        return self._head | {"choices": choices, "usage": self._usage(marks)}

    def chunks(self, marks: list[Mark]) -> list[dict[str, Any]]:
        """What is new since the last call."""
        deltas = [delta for choice, mark in zip(self._choices, marks, strict=True) for delta in choice.deltas(mark)]
        chunks: list[dict[str, Any]] = [self._head | {"choices": [delta]} for delta in deltas]
        if self._request.stream_options.include_usage:
            chunks = [chunk | {"usage": None} for chunk in chunks]
            if all(mark.finished for mark in marks):
                chunks.append(self._head | {"choices": [], "usage": self._usage(marks)})
        return chunks

    def _usage(self, marks: list[Mark]) -> dict[str, Any]:
        firsts = self.generations[:: self._request.n]  # a prompt counts once
        prompt, completion = sum(len(first.prompt_ids) for first in firsts), sum(mark.tokens for mark in marks)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(first.cached_tokens for first in firsts)},
        }
