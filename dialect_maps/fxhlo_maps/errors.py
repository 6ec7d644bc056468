"""The errors that users see."""


class Error(Exception):
    """Base of every error that fxhlo raises on purpose."""


class UnsupportedError(Error):
    """The program holds something that cannot be lowered exactly. Raised at import."""

    ops: tuple[str, ...] = ()  # the names of the ops at fault, where ops are


class InputError(Error):
    """The arguments of a call are not ones that the program was imported for."""


class ArchiveError(Error):
    """A saved program cannot be read or written."""
