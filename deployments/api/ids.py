"""Ids for replies and the objects inside them."""

import uuid


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]
