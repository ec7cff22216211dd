"""What each rank says of itself before a mapping is chosen."""

from typing import Any

from parallel.place import Place


def describe(place: Place, *arguments: Any) -> Any:
    return {"rank": place.rank}
