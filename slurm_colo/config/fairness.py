"""The [fairness] settings."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

OrderName = Literal["priority", "finish-time-fair"]
ORDER_NAMES: tuple[OrderName, ...] = get_args(OrderName)


class FairnessSettings(Struct, frozen=True, forbid_unknown_fields=True):
    order: OrderName = "priority"
    f: Annotated[float, Meta(ge=0, le=1)] = 0.8  # the worst-off 1 - f of the users bid
    patience_s: Annotated[float, Meta(ge=0)] = 600.0  # then a waiting job has room kept for it
