"""Test suites for a back end: `cases` and `operators` make the cases, `folder` holds them, `running` judges them."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

INDEX = "suite.json"


def is_named(name: str) -> bool:
    try:
        return (Path(name) / INDEX).is_file()
    except OSError:
        return False


def is_chosen(patterns: Sequence[str], *names: str) -> bool:
    """For `-k`: a pattern is part of a name, or with wildcards the whole of one."""
    return not patterns or any(each in name or fnmatch.fnmatchcase(name, each) for each in patterns for name in names)
