"""The error for mistakes that the user can fix."""

from collections.abc import Collection
from numbers import Integral


class UserError(ValueError):
    """Bad input. The message names the cause, and commands print it without a traceback."""


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UserError(f"{name} must be a whole number of at least {least}; got {value!r}.")
