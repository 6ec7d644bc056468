"""Pairs the ops of two modules by what they are and how they are connected, whatever their order and numbering."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fxhlo.inspecting.listing import attributes_of
from fxhlo.signature import attributes

_SIGNATURE = ("function_type", "arg_attrs", "res_attrs")


@dataclass(eq=False)
class Item:
    """An op, an argument of a region, or a result of a function. Equal labels are equal but for the operands."""

    kind: str  # "op", "argument" or "result"
    label: Hashable
    parent: "Item | None"
    operation: Any  # itself, or the one that it belongs to
    value: Any = None  # of an argument or a result
    attributes: Any = None  # of a function's
    operands: list[tuple["Item", int]] = field(default_factory=list)  # each with the number of its result
    users: list["Item"] = field(default_factory=list)
    edges: list["Item"] = field(default_factory=list)  # the arguments and the terminators of its regions
    is_ordered: bool = False  # whether its place among others of its kind matters
    twin: "Item | None" = None


def items_of(module: Any) -> list[Item]:
    """In the order of the text. Labels compare only within one context."""
    items: list[Item] = []
    makers: dict[Any, tuple[Item, int]] = {}

    def add(item: Item, operands: Iterable[Any], results: Iterable[Any]) -> Item:
        item.operands = [makers[value] for value in operands]
        for maker, _ in item.operands:
            maker.users.append(item)
        makers.update({value: (item, number) for number, value in enumerate(results)})
        items.append(item)
        return item

    def walk(operation: Any, parent: Item | None, place: Hashable) -> Item:
        is_function = operation.name == "func.func"
        fixed = tuple(each for each in attributes_of(operation) if not (is_function and each[0] in _SIGNATURE))
        types = tuple(tuple(value.type for value in side) for side in (operation.operands, operation.results))
        item = Item("op", (operation.name, place, fixed, types), parent, operation)
        item.is_ordered = bool(dict(fixed).get("has_side_effect"))
        add(item, operation.operands, operation.results)
        for region, block in ((at, each) for at, inner in enumerate(operation.regions) for each in inner.blocks):
            arguments = [add(each, [], [each.value]) for each in _ports(item, "argument", block.arguments, region)]
            inside = [each.operation for each in block.operations]
            if is_function:
                for each in inside[:-1]:
                    walk(each, item, region)
                for each in _ports(item, "result", inside[-1].operands, region):
                    add(each, [each.value], [])
            else:
                item.edges += [*arguments, *[walk(each, item, region) for each in inside][-1:]]
        return item

    for operation in module.body.operations:
        walk(operation.operation, None, None)
    return items


def _ports(owner: Item, kind: str, values: Iterable[Any], region: int) -> list[Item]:
    """One that has a name goes by it, so that a new weight does not shift all the others."""
    key, found = "arg_attrs" if kind == "argument" else "res_attrs", []
    rows = attributes.read(owner.operation, key) if key in owner.operation.attributes else []
    for position, value in enumerate(values):
        row = rows[position] if rows else None
        label = (kind, region, value.type, _without_places(row), None if row and attributes.NAME in row else position)
        found.append(Item(kind, label, owner, owner.operation, value, row, is_ordered=True))
    return found


def _without_places(row: Any) -> Hashable:
    """The message of a run-time check goes on to tell its source line, which is a location like any other."""
    return re.sub(r'\\0A(?:[^"\\]|\\.)*', "", str(row)) if row and "fxhlo.checks" in row else row


def match(old: Sequence[Item], new: Sequence[Item]) -> None:
    """Gives twins to the items that correspond. If the modules are alike, that is all of them.

    Pairs spread forwards from the arguments, and then backwards from the results. Where changes stop them on both
    sides, weaker evidence starts them again: a label that only two have, and last their order.
    """
    while paired := _pair_unique(old, new, _wiring) or _pair_unique(old, new, _label):
        _spread(paired)
    waiting = _grouped(new, _label)
    for item in old:
        if item.twin is None and (others := [each for each in waiting.get(_label(item), ()) if each.twin is None]):
            _spread([_pair(item, others[0])])
            waiting = _grouped(new, _label) if item.edges else waiting


def _spread(paired: Sequence[Item]) -> None:
    """From items of the old module. A step is taken only when none of a surer kind is left."""
    pending: list[deque[Item]] = [deque(paired) for _ in _STEPS]
    while (kind := next((kind for kind, queue in enumerate(pending) if queue), None)) is not None:
        item = pending[kind].popleft()
        assert item.twin is not None
        found = _STEPS[kind](item, item.twin)
        for queue in pending:
            queue.extend(found)


def _forwards(ours: Item, theirs: Item) -> list[Item]:
    """Users all of whose operands correspond."""
    arguments = [(a, b) for a, b in zip(ours.edges, theirs.edges) if a.kind == "argument"]
    return _pair_alike(arguments) + _pair_unique(ours.users, theirs.users, _wiring)


def _backwards(ours: Item, theirs: Item) -> list[Item]:
    makers = [(a, b) for (a, _), (b, _) in zip(ours.operands, theirs.operands)]
    return _pair_alike([*makers, *zip(ours.edges, theirs.edges)])


def _sideways(ours: Item, theirs: Item) -> list[Item]:
    """Users that have this one operand in common, as a weight."""
    return _pair_unique(ours.users, theirs.users, _label)


_STEPS = (_forwards, _backwards, _sideways)


def _identity(item: Item) -> frozenset[Item | None]:
    """Equal for twins."""
    return frozenset((item, item.twin))


def _label(item: Item) -> Hashable:
    return item.label, item.parent and _identity(item.parent)


def _wiring(item: Item) -> Hashable:
    """A result of a function is known by its name."""
    operands = item.operands if item.kind == "op" else ()
    return _label(item), tuple((_identity(maker), number) for maker, number in operands)


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> dict[Hashable, list[Item]]:
    groups = defaultdict(list)
    for item in dict.fromkeys(items):
        if item.twin is None:
            groups[key(item)].append(item)
    return groups


def _pair_unique(ours: Iterable[Item], theirs: Iterable[Item], key: Callable[[Item], Hashable]) -> list[Item]:
    others = _grouped(theirs, key)
    groups = [(group, others.get(common, [])) for common, group in _grouped(ours, key).items()]
    return [_pair(a[0], b[0]) for a, b in groups if len(a) == len(b) == 1]


def _pair_alike(pairs: Iterable[tuple[Item, Item]]) -> list[Item]:
    return [_pair(a, b) for a, b in pairs if a.twin is None and b.twin is None and _label(a) == _label(b)]


def _pair(ours: Item, theirs: Item) -> Item:
    ours.twin, theirs.twin = theirs, ours
    return ours
