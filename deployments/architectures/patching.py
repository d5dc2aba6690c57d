"""Changes to a model that last for one step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def replaced(objects: list[Any], method: str, replace: Callable[[Any], Any]) -> Iterator[None]:
    """Gives each object the method that `replace` makes for it. accelerate may already have set one on the object."""
    before = [vars(each).get(method) for each in objects]
    for each in objects:
        vars(each)[method] = replace(each)
    try:
        yield
    finally:
        for each, own in zip(objects, before, strict=True):
            del vars(each)[method]
            if own is not None:
                vars(each)[method] = own
