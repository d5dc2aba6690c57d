"""Large values in a form that the ingress can pass on without reading them.

Pickling or unpickling a million objects holds Python's interpreter lock for seconds. Copying their bytes does not.
"""

import pickle
from dataclasses import dataclass
from typing import Any, Generic, SupportsIndex, TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True)
class Packed(Generic[Value]):
    data: bytes | memoryview  # the value, pickled
    outline: Any = None  # the little that the ingress has to know of it

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """Lets Ray and the offload link carry the data beside the pickle, which saves copying it in and out."""
        return Packed, (pickle.PickleBuffer(self.data) if int(protocol) >= 5 else bytes(self.data), self.outline)


def pack(value: Value, outline: Any = None) -> Packed[Value]:
    return Packed(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), outline)


def unpack(value: Value | Packed[Value]) -> Value:
    """A value that was never packed is returned as it is."""
    return pickle.loads(value.data) if isinstance(value, Packed) else value
