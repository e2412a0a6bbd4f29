"""The words in a column's name."""

import re

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[^\W_A-Za-z0-9]+")


def name_words(name: str) -> list[str]:
    """Split a name such as ``pickup_lat``, ``pickupLat`` or ``Lat (deg)`` into lower-case words."""
    return [word.lower() for word in _WORD.findall(name)]
