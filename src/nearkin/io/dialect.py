"""How a file is written: the user's options (`Dialect`), and what was found (`FileFormat`)."""

import codecs
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from nearkin._utils.messages import option

SPACES = " "  # As a delimiter, any run of spaces and tabs.
NO_QUOTE = ""

_DELIMITER_WORDS = {"tab": "\t", "space": SPACES, "spaces": SPACES}
_ESCAPE = re.compile(r"\\(?:t|[0-3][0-7]{2}|x[0-9a-fA-F]{2}|u00[0-9a-fA-F]{2})")  # Such as \x01.
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", SPACES: "spaces"}


class FileFormat(NamedTuple):
    """How a file was read. None means that the file did not show it, or that it does not apply."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | None = None
    header: bool | None = None
    header_rows: int = 1  # The rows that the header takes, if there is one.
    title_rows: int = 0
    first_index: int | None = None  # Whether a LIBSVM file counts its columns from 0 or from 1.
    names: tuple[str, ...] = ()
    target: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """Give the fields as built-in Python values."""
        return self._asdict() | {"names": list(self.names)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "FileFormat":
        """Check and rebuild the format that a model file stores.

        Only the fields that guide the reading of later files are kept.
        """
        names = stored.get("names", [])
        delimiter = stored.get("delimiter")
        quote = stored.get("quote")
        checks = {
            "encoding": stored.get("encoding") is None or _is_encoding(stored["encoding"]),
            "delimiter": delimiter is None or _is_delimiter(delimiter),
            "quote": quote is None or (_is_quote(quote) and quote != delimiter),
            "decimal": stored.get("decimal") in (None, ".", ","),
            "day_first": isinstance(stored.get("day_first"), bool | None),
            "header": isinstance(stored.get("header"), bool | None),
            "header_rows": type(stored.get("header_rows", 1)) is int,
            "first_index": stored.get("first_index") in (None, 0, 1),
            "target": isinstance(stored.get("target"), str | None),
            "names": isinstance(names, list | tuple)
            and all(isinstance(name, str) for name in names)
            and len(set(names)) == len(names),
        }
        for field, is_valid in checks.items():
            if not is_valid:
                raise ValueError(f"The model file is damaged: its file's {field} is not valid.")
        fields = {field: stored[field] for field in checks if field in stored}
        return cls(**fields)._replace(names=tuple(names))

    def names_for(self, n_columns: int) -> tuple[str, ...]:
        """Give this file's column names for a later file that has `n_columns` and no header.

        That file may lack the target. If the count fits neither way, give no names.
        """
        if n_columns == len(self.names):
            return self.names
        features = tuple(name for name in self.names if name != self.target)
        return features if n_columns == len(features) else ()

    def describe(self) -> str:
        """Describe the format for the user, as in ``text, UTF-8, split at commas, a header``."""
        parts = [self.format or "a table"]
        if self.sheet is not None:
            parts.append(f"sheet {self.sheet!r}")
        if self.encoding is not None:
            parts.append(self.encoding)
        if self.delimiter is not None:
            name = _DELIMITER_NAMES.get(self.delimiter, repr(self.delimiter))
            parts.append(f"split at {name}")
        if self.quote not in (None, '"'):
            parts.append(f"quoted with {self.quote}" if self.quote else "quotes kept as text")
        if self.title_rows:
            parts.append(f"{self.title_rows} title {'row' if self.title_rows == 1 else 'rows'}")
        if self.header is not None:
            rows = f" of {self.header_rows} rows" if self.header_rows > 1 else ""
            parts.append(f"a header{rows}" if self.header else "no header")
        if self.decimal == ",":
            parts.append("decimal commas")
        if self.day_first is not None:
            parts.append("dates day first" if self.day_first else "dates month first")
        return ", ".join(parts)


class Dialect(NamedTuple):
    """The user's options for reading a file. None means that it is detected."""

    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: str | None = None
    header: bool | None = None
    header_rows: int | None = None
    names: tuple[str, ...] | None = None
    quote: str | None = None
    remembered: FileFormat = FileFormat()  # An earlier file's. It settles what is ambiguous here.
    partition_keys: Mapping[str, str | None] = {}  # Of a Parquet file that is part of a folder.

    def as_typed(self) -> dict[str, Any]:
        """Give the user's options by name, as they would be typed on the command line."""
        options = self._asdict()
        del options["remembered"], options["partition_keys"]
        options["names"] = self.names and ",".join(self.names)
        options["quote"] = "none" if self.quote == NO_QUOTE else self.quote
        return options

    def checked(self) -> "Dialect":
        """Validate and normalise the options."""
        delimiter = self.delimiter and _DELIMITER_WORDS.get(self.delimiter, self.delimiter)
        if delimiter is not None and _ESCAPE.fullmatch(delimiter):
            delimiter = delimiter.encode().decode("unicode_escape")
        if delimiter is not None and not _is_delimiter(delimiter):
            raise ValueError(
                f"{option('delimiter')} must be one character, tab or space; got {delimiter!r}."
            )
        quote = NO_QUOTE if self.quote == "none" else self.quote
        if quote is not None and (not _is_quote(quote) or quote == delimiter):
            raise ValueError(
                f"{option('quote')} must be none, or one character that is not the delimiter; got "
                f"{quote!r}."
            )
        if self.names is not None and ("" in self.names or len(set(self.names)) < len(self.names)):
            raise ValueError(
                f"{option('names')} must list different names with commas between, as in a,b,c."
            )
        if self.header is False and self.header_rows is not None:
            raise ValueError(f"Pass either {option('header', False)} or {option('header_rows')}.")
        if self.encoding is not None and not _is_encoding(self.encoding):
            raise ValueError(f"{option('encoding')}: no encoding is called {self.encoding!r}.")
        return self._replace(delimiter=delimiter, quote=quote)


def _is_encoding(name: Any) -> bool:
    try:
        "".encode(codecs.lookup(name).name)  # Refuses codecs such as hex.
    except (LookupError, TypeError, ValueError):
        return False
    return True


def _is_delimiter(mark: object) -> bool:
    return isinstance(mark, str) and len(mark) == 1 and mark not in '"\r\n'


def _is_quote(mark: object) -> bool:
    if not isinstance(mark, str):
        return False
    return mark == NO_QUOTE or (len(mark) == 1 and mark.isascii() and mark not in " \t\r\n,;|")
