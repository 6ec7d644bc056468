"""The syntax of axes and sizes on the command line. These are `type=` functions for argparse."""

import re
from argparse import ArgumentTypeError
from typing import NamedTuple

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_PLACE = r"(?P<input>[^:=]+):(?P<index>-?[0-9]+)"


class Place(NamedTuple):
    """One axis of one input, written `x:0`."""

    input: str
    axis: int

    def __str__(self) -> str:
        return f"{self.input}:{self.axis}"


Sizes = dict[str | Place, int]


def axes(text: str) -> list[tuple[Place | None, str]]:
    """Parse `batch,length` or `x:0=batch,mask:0=batch`."""
    matches = _items(text, rf"(?:{_PLACE}=)?(?P<name>{_NAME})", "NAME or INPUT:AXIS=NAME, such as batch or x:0=batch")
    return [(_place(match), match["name"]) for match in matches]


def sizes(text: str) -> Sizes:
    """Parse `batch=4,length=128` or `x:0=4`."""
    pattern = rf"(?:{_PLACE}|(?P<name>{_NAME}))=(?P<size>[0-9]{{1,9}})"
    matches = _items(text, pattern, "NAME=SIZE or INPUT:AXIS=SIZE, such as batch=4 or x:0=4")
    return {_place(match) or match["name"]: int(match["size"]) for match in matches}


def count(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise ArgumentTypeError(f"expected a whole number above 0, but got {text!r}")
    return int(text)


def bounds(text: str) -> dict[str, list[int]]:
    """Parse `batch=8,length=512`, or `length=128/512` for a module for each bound."""
    pattern = rf"(?P<name>{_NAME})=(?P<bounds>[0-9]{{1,10}}(/[0-9]{{1,10}})*)"
    found: dict[str, list[int]] = {}
    for match in _items(text, pattern, "NAME=BOUND, such as batch=8 or length=128/512"):
        found.setdefault(match["name"], []).extend(map(int, match["bounds"].split("/")))
    return found


def _items(text: str, pattern: str, expected: str) -> list[re.Match[str]]:
    matches = []
    for item in text.split(","):
        if not (match := re.fullmatch(pattern, item.strip())):
            raise ArgumentTypeError(f"expected {expected}, but got {item!r}")
        matches.append(match)
    return matches


def _place(match: re.Match[str]) -> Place | None:
    return Place(match["input"], int(match["index"])) if match["input"] else None
