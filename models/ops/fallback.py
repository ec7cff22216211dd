"""Falls back to plain torch for the kernels that a fast back end lacks, or that failed the start-up check."""

from collections.abc import Callable
from functools import partial
from typing import Any

from models.ops.calls import PRODUCTS, Call
from models.ops.interface import Kernels
from models.ops.operation import Need


def fall_back(fast: Kernels, reference: Kernels, needs: set[Need]) -> None:
    """Changes `fast`. The reference's products read values on the host, so a recording is cut around them."""

    def dispatch(product: str, own: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        call = Call.of(product, *arguments, **named)
        if call.need not in needs:
            return own(*arguments, **named)
        return fast.unrecorded(partial(call.run, reference), call.product_shape)

    fast.distrusted = needs
    for product in PRODUCTS.keys() & {operation for operation, _ in needs}:
        setattr(fast, product, partial(dispatch, product, getattr(fast, product)))
