"""Quoting a cell in a message."""


def shortened(text: str, length: int = 60) -> str:
    """Cut text that would swamp a message."""
    return text if len(text) <= length else text[: length - 3] + "..."
