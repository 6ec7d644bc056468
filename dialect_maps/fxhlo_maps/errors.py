"""The errors that users see."""


class Error(Exception):
    """Base of every error that fxhlo raises on purpose."""


class UnsupportedError(Error):
    """The program holds something that cannot be lowered exactly. Raised at import."""

    ops: tuple[str, ...] = ()  # the names of the ops at fault, where ops are


class InputError(Error):
    """The arguments of a call are not ones that the program was imported for."""


class UntracedError(InputError):
    """Eager may well take the call, but the module holds only for other sizes or for another path."""


class BoundError(InputError):
    """A size is above the bound that the module was padded to."""


UNTRACED = "the program was not traced for this data"  # how the message of a check for that begins


class ArchiveError(Error):
    """A saved program cannot be read or written."""
