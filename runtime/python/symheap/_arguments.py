"""Checks of the arguments that do not reach the native module as they were given."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from typing import SupportsIndex, TypeVar

from ._errors import InvalidArgumentError

Item = TypeVar("Item")


def listed(items: Iterable[Item], argument: str) -> list[Item]:
    try:
        iterator = iter(items)
    except TypeError:
        raise InvalidArgumentError(argument, f"{items!r} is not a sequence") from None
    return list(iterator)


def whole_number(value: SupportsIndex | None, argument: str) -> int:
    if value is not None:
        with suppress(TypeError):
            return operator.index(value)
    raise InvalidArgumentError(argument, f"{value!r} is not a whole number")
