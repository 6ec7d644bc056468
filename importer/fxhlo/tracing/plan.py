"""What the attempts so far have taught about how to trace a model. Each lesson starts the trace again."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn


class Site(NamedTuple):
    """Code at whose end the paths through it join again."""

    kind: str  # "statement", "loop", "function", "module", "op" or "call"; or what a function rewrites: "numbers", "is"
    owner: Any  # a file, a class of modules, or the name of what is called
    line: int = 0
    column: int = 0


MODEL = Site("call", "the model")


class Again(BaseException):
    """No model catches this, as some do every `Exception`."""


@dataclass
class Plan:
    has_autograd: bool = False  # without it, composite ops stay whole
    is_single: bool = False  # whether only the example's path is followed
    has_symbolic_flags: bool = True  # not if the model has an `is True` that cannot be rewritten
    may_have_items: bool = True  # lists whose length stays a symbol, which only Python's own loops take
    has_items: bool = False
    knows_sizes: bool = False  # whether those that come from data are all taken from the example
    fixes_sizes: bool = False  # the dynamic ones, as what the model keeps may have them in its shapes or its keys
    reads_sizes: bool = False
    read_tables: dict[str, str] = field(default_factory=dict)  # see `tables`. Each has the line that first reads it.
    known_tables: set[str] = field(default_factory=set)
    written_tables: set[str] = field(default_factory=set)
    sites: set[Site] = field(default_factory=set)
    dropped: set[Site] = field(default_factory=set)  # where paths do not join, so that the code around them has to
    around: dict[Site, Site] = field(default_factory=dict)  # the next larger piece of code
    pinned: set[Site] = field(default_factory=set)  # where there are too many, so that only the example's is followed
    carried: defaultdict[Site, set[str]] = field(default_factory=lambda: defaultdict(set))  # by each loop
    with_numbers: set[Site] = field(default_factory=set)  # where Python numbers were joined

    def add(self, site: Site) -> NoReturn:
        self.sites.add(site)
        raise Again

    def drop(self, site: Site) -> NoReturn:
        if unknown := self._unknown_tables():
            self.know(unknown)
        if site.kind == "call":
            self.pin(site)
        self.sites.discard(site)
        self.dropped.add(site)
        self.with_numbers.discard(site)
        if (outer := self.around.get(site)) and outer not in self.dropped:  # which saves the attempt that would find it
            self.sites.add(outer)
        raise Again

    def pin(self, site: Site) -> NoReturn:
        if site in self.pinned:
            self.is_single = True
        self.pinned.add(site)
        self.with_numbers.discard(site)
        raise Again

    def use_autograd(self) -> NoReturn:
        self.has_autograd = True
        raise Again

    def know(self, tables: set[str]) -> NoReturn:
        """Code that works through a table goes many ways, each of which would cost attempts."""
        self.known_tables |= tables
        self.is_single = True
        raise Again

    def _unknown_tables(self) -> set[str]:
        return self.read_tables.keys() - self.known_tables - self.written_tables

    def forget(self, table: str) -> NoReturn:
        self.known_tables.discard(table)
        self.written_tables.add(table)
        raise Again

    def retreat(self) -> bool:
        """After a failure, follow fewer paths, since the model may have met a symbol where it needs a number."""
        if unknown := self._unknown_tables():
            self.known_tables |= unknown
            self.is_single = True
            return True
        if self.has_items and self.may_have_items:
            self.may_have_items = False
            return True
        if self.is_single or not (self.sites or self.with_numbers):
            if self.knows_sizes or not self.reads_sizes:
                return False
            self.is_single = self.knows_sizes = True
            return True
        if doubtful := self.with_numbers - self.pinned - self.dropped:
            self.pinned |= {site for site in doubtful if site.kind == "call"}
            self.dropped |= doubtful
            self.sites -= doubtful
        else:
            self.is_single = True
        self.with_numbers.clear()
        return True
