"""The errors that users see."""


class Error(Exception):
    """Base of every error that fxhlo raises on purpose."""


class UnsupportedError(Error):
    """The program holds something that cannot be lowered exactly. Raised at import."""


class InputError(Error):
    """The arguments of a call are not ones that the program was imported for."""


class ArchiveError(Error):
    """A saved program cannot be read or written."""
