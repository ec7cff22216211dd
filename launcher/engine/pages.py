"""The cache's pages, as numbers that mean the same on every rank, and the prefixes that they hold."""

from collections import Counter, OrderedDict
from collections.abc import Sequence


class Pages:
    """A full page can be named after all the tokens up to its end. Others may then share it, even once it is idle.

    On a CPU an untouched page takes no memory, so one is touched only while at most `most_idle` are idle.
    """

    def __init__(self, count: int, most_idle: int = 0) -> None:
        self.count, self._most_idle, self._touched = count, most_idle, 0
        self._users: Counter[int] = Counter()
        self._blank: list[int] = []  # touched, with no user and no name
        self._idle: OrderedDict[int, None] = OrderedDict()  # named, with no user; the longest idle first
        self._by_name: dict[bytes, int] = {}
        self._names: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def free(self) -> int:
        return self.count - self.used

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self._touched < self.count and len(self._idle) <= self._most_idle:
            page, self._touched = self._touched, self._touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_name[self._names.pop(page)]
        self._users[page] = 1
        return page

    def give_back(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix must outlast what follows it
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._names:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def name(self, page: int, name: bytes) -> None:
        if name not in self._by_name:
            self._by_name[name], self._names[page] = page, name

    def find(self, name: bytes) -> int | None:
        return self._by_name.get(name)

    def is_used(self, page: int) -> bool:
        return page in self._users

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self._users[page] += 1
        return page

    def forget_names(self) -> None:
        self._blank += self._idle
        for table in (self._idle, self._by_name, self._names):
            table.clear()
