"""What an answer is read into."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    """A piece of the latest call's JSON object. The object is whole unless the answer was cut short."""

    text: str


Event = Reasoning | Content | CallStart | Arguments


def joined(events: Iterable[Event]) -> list[Event]:
    """Merges consecutive text events of the same kind."""
    whole: list[Event] = []
    for kind, group in groupby(events, type):
        run = list(group)
        texts = [event.text for event in run if not isinstance(event, CallStart)]
        whole += [kind("".join(texts))] if texts else run
    return whole
