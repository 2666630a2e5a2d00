"""Validate the scalar arguments that several functions share."""

from numbers import Integral
from typing import TypeVar

Choice = TypeVar("Choice")


def check_count(value: object, name: str, minimum: int = 1) -> int:
    """Return `value` as an int, or raise unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"`{name}` must be an integer of at least {minimum}, but is {value!r}.")
    return int(value)


def check_choice(value: Choice, choices: tuple[object, ...], name: str) -> Choice:
    """Return `value`, or raise unless it is one of `choices`."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {choices}, but is {value!r}.")
    return value
