"""Write docs/api.md from the docstrings of the public names."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nearkin as nk

PAGE = Path(__file__).with_name("api.md")
_INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. A method that several classes share is described
once. Estimators also have scikit-learn's `get_params`, `set_params` and the like.
"""


def _public_names() -> Iterator[tuple[str, Any]]:
    for name in sorted([*nk.__all__, "distributed"], key=lambda name: (name.islower(), name)):
        value = getattr(nk, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{own}", getattr(value, own)) for own in value.__all__)
        else:
            yield name, value


def _call(name: str, value: Any) -> str:
    """Write a signature without its annotations."""
    if inspect.isclass(value) and issubclass(value, Exception):
        return name
    parameters = [
        one.replace(annotation=one.empty)
        for one in inspect.signature(value).parameters.values()
        if one.name != "self"
    ]
    call = re.sub(r"<factory>", "...", f"{name}{inspect.Signature(parameters)}")
    return textwrap.fill(call, 100, subsequent_indent="    ", break_on_hyphens=False)


def _markdown(value: Any) -> str:
    """Turn numpydoc's sections into lists and code blocks."""
    summary, *sections = re.split(r"\n+(\w+)\n-+\n", inspect.getdoc(value) or "")
    parts = [summary]
    for title, text in zip(sections[::2], sections[1::2], strict=True):
        if title == "Examples":
            parts.append(re.sub(r"(?s)>>> .*", lambda code: f"```python\n{code[0]}\n```", text))
        else:
            items = re.sub(r"(?m)^(\S.*)\n(?=    )", r"\1: ", text.replace("``", "`"))
            items = re.sub(r"(?m)^(\S.*?)(?: : (.*?))?(:  +|$)", _item, items)
            parts.append(f"{title}:\n\n{items}")
    return "\n\n".join(parts)


def _item(line: re.Match[str]) -> str:
    names, kind, separator = line.groups()
    names = names if "`" in names or " of " in names else f"`{names}`"
    return f"- {names}{f' ({kind})' if kind else ''}{': ' if separator else ''}"


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """List the documented methods and properties that are ours."""
    for name in dir(cls):
        member = inspect.getattr_static(cls, name)
        member = member.fget if isinstance(member, property) else getattr(member, "fn", member)
        is_ours = inspect.isfunction(member) and member.__module__.startswith("nearkin")
        if is_ours and member.__doc__ and not name.startswith("_"):
            yield name, member


def _link(name: str, label: str) -> str:
    return f"[`{label}`](#{name.replace('.', '').lower()})"


def render() -> str:
    """Give the page."""
    names, described = dict(_public_names()), {}
    parts = [
        _INTRODUCTION.strip(),
        textwrap.fill(", ".join(map(_link, names, names)), 100, break_long_words=False),
    ]
    for name, value in names.items():
        parts += [f"## {name}", f"```text\n{_call(name, value)}\n```", _markdown(value)]
        members = dict(_members(value)) if inspect.isclass(value) else {}
        if shared := [
            _link(described[one], own) for own, one in members.items() if one in described
        ]:
            parts.append("Shared: " + ",\n".join(shared) + ".")
        for own, member in members.items():
            if member not in described:
                described[member] = f"{name}.{own}"
                parts.append(f"### {name}.{own}")
                if not isinstance(inspect.getattr_static(value, own), property):
                    parts.append(f"```text\n{_call(own, member)}\n```")
                parts.append(_markdown(member))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
