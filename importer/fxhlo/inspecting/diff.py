"""How two modules differ in structure."""

import contextlib
import difflib
import io
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from fxhlo.inspecting import matching
from fxhlo.inspecting.listing import CONTROL_FLOW, Listing
from fxhlo.inspecting.matching import Item
from fxhlo.transforms import modules
from fxhlo_maps.hlo.builder import Site, new_context, run_passes

_WIDTH = 240


class Change(NamedTuple):
    sign: str  # "-" for the old module's line, "+" for the new one's
    text: str
    site: Site


def changes(old: Listing, new: Listing) -> list[Change]:
    """Empty if the modules are alike. An op whose only change is to read a changed op is not one."""
    context = new_context()
    sides = [_Side(listing, sign, context) for listing, sign in ((old, "-"), (new, "+"))]
    matching.match(sides[0].items, sides[1].items)
    moved = set(_out_of_order(sides[0].items, sides[1].items))
    places = {item: place for place, item in enumerate(sides[1].items)}
    found: list[tuple[int, Change]] = []
    place = 0
    for item in sides[0].items:
        place = places[item.twin] + 1 if item.twin else place
        if item.twin is None and _is_outermost(item):
            found.append((place, sides[0].change(item)))
        elif item.twin and (item in moved or _is_rewired(item, item.twin)):
            found += [(place - 1, sides[0].change(item)), (place - 1, sides[1].change(item.twin))]
    found += [(at, sides[1].change(item)) for item, at in places.items() if item.twin is None and _is_outermost(item)]
    return [change for _, change in sorted(found, key=lambda pair: pair[0])]


def as_text(found: Sequence[Change], most: int | None = None) -> str:
    """Under the source line of each. A module that does not know its lines goes under those of the other."""
    lines, heading = list[str](), ""
    for index, change in enumerate(found[:most]):
        following = next((each for each in found[index : index + 50] if each.sign != change.sign), change)
        own = _heading(change.site) or (_heading(following.site) if change.sign == "-" else "")
        if own != heading:
            lines.append(f"@@ {own}".strip())
        heading = own
        lines.append(f"{change.sign} {change.text}")
    counts = [sum(change.sign == sign for change in found) for sign in "-+"]
    rest = [f"... and {len(found) - most} more"] if most is not None and len(found) > most else []
    return "\n".join([*lines, *rest, f"{counts[0]} removed, {counts[1]} added"])


def _heading(site: Site) -> str:
    where = " in ".join(filter(None, (site.source, site.module)))
    return ": ".join(filter(None, (where, site.op or site.node, site.code)))


class _Side:
    def __init__(self, listing: Listing, sign: str, context: Any) -> None:
        self.listing, self.sign = listing, sign
        self.module = ir.Module.parse(modules.to_bytes(listing.module), context)
        # An attribute that has its default value may be written out or not. VHLO has one form for both.
        with contextlib.suppress(ir.MLIRError):  # it holds ops of other dialects
            copy = modules.clone(self.module)
            run_passes(copy, "stablehlo-legalize-to-vhlo,vhlo-legalize-to-stablehlo")
            self.module = copy
        self.items, self.names = matching.items_of(self.module), ir.AsmState(self.module.operation)

    def change(self, item: Item) -> Change:
        if item.kind == "op":
            item.operation.print(self.names, file=(buffer := io.StringIO()))
            text, site = buffer.getvalue().strip().partition("\n")[0], self.listing.site_of(item.operation)
        else:
            text = f"{item.kind} {item.value.get_name(self.names)}: {item.value.type} {item.attributes or ''}".strip()
            near = [*item.users, *(maker for maker, _ in item.operands)]
            site = next((self.listing.site_of(each.operation) for each in near if each.kind == "op"), Site())
        if len(text) > _WIDTH:  # the checksum tells apart two constants that differ only in what is left out
            text = f"{text[: _WIDTH - 80]}...(crc32 {zlib.crc32(text.partition(' = ')[2].encode()):08x})...{text[-60:]}"
        return Change(self.sign, text, site)


def _is_outermost(item: Item) -> bool:
    """The body of a reduction that is new is not news. That of a loop or a function is."""
    parent = item.parent
    return parent is None or parent.twin is not None or (item.kind == "op" and parent.operation.name in CONTROL_FLOW)


def _is_rewired(ours: Item, theirs: Item) -> bool:
    for (a, first), (b, second) in zip(ours.operands, theirs.operands, strict=True):
        if a.twin and b.twin:
            if (a.twin, first) != (b, second):
                return True
        elif a.twin or b.twin:
            kept, changed = (a, b) if a.twin else (b, a)
            if not _reaches(changed, kept.twin):
                return True
    return False


def _reaches(changed: Item, kept: Item | None) -> bool:
    """By way of changed ops alone, which were then put in between."""
    pending, seen = [changed], {changed}
    while pending:
        makers = {maker for maker, _ in pending.pop().operands} - seen
        if kept in makers:
            return True
        seen |= makers
        pending += [maker for maker in makers if maker.twin is None]
    return False


def _out_of_order(old: Sequence[Item], new: Sequence[Item]) -> Iterator[Item]:
    """Among the arguments or the results of a function, or among ops with side effects."""
    groups: dict[Any, tuple[list[Item], list[Item]]] = defaultdict(lambda: ([], []))
    for side, items in enumerate((old, new)):
        for item in (each.twin if side else each for each in items if each.is_ordered and each.twin):
            assert item is not None
            groups[item.parent, item.kind][side].append(item)
    for ours, theirs in groups.values():
        steps = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
        yield from itertools.chain.from_iterable(ours[start:end] for tag, start, end, *_ in steps if tag != "equal")
