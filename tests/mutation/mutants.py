"""Back ends with one fault each. They edit the module that they get, and then run it on XLA."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir

from fxhlo import backends
from fxhlo.signature import attributes
from fxhlo.transforms import editing, modules, serializing
from fxhlo.transforms.editing import operations_in
from fxhlo_maps import hlo

SWAPS = {
    "add": hlo.subtract,
    "subtract": hlo.add,
    "multiply": lambda a, b: a * abs(b),
    "divide": hlo.multiply,
    "maximum": hlo.minimum,
    "rsqrt": hlo.sqrt,
    "exponential": lambda x: hlo.exp(x * 0.693),  # base 2
    "tanh": hlo.logistic,
    "logistic": hlo.tanh,
    "sine": lambda x: x,
    "cosine": lambda x: 1 - x * x / 2,
    "negate": lambda x: x,
    "select": lambda condition, a, b: hlo.select(condition, b, a),
    "power": hlo.multiply,
}


def swapped(op, *operands):
    return SWAPS[name_of(op)](*operands)


def last_column_lost(op, *operands):
    """As when a kernel forgets the remainder of its tiles."""
    (result,) = editing.copy_of(op, operands)
    return hlo.select(hlo.iota(result.shape, result.rank - 1) == result.shape[-1] - 1, 0, result)


def slightly_high(op, *operands):
    return editing.copy_of(op, operands)[0] * 1.03


def with_attribute(name, change):
    def edit(op, *operands):
        (result,) = editing.copy_of(op, operands)
        result.handle.owner.attributes[name] = ir.Attribute.parse(change(str(op.attributes[name])))
        return result

    return edit


def flipped_kernel(op, x, kernel):
    return editing.copy_of(op, [x, hlo.reverse(kernel, range(2, kernel.rank))])


def reshaped_not_transposed(op, x):
    return hlo.reshape(x, op.result.type.shape)


def slice_from_zero(op, x):
    return functools.reduce(lambda y, axis: hlo.slice_axis(y, axis, 0, op.result.type.shape[axis]), range(x.rank), x)


def wrong_identity(op, x, start):
    return editing.copy_of(op, [x, hlo.full_like(start, 1)])


def larger_epsilon(op, x, y):
    return x + y * 30


def has_epsilon(op):
    values = editing.constant_values(op.operands[1])
    return values is not None and values.size == 1 and 0 < abs(float(values.ravel()[0])) < 1e-4


# name: (the op, its edit, the ops of that name to which it applies)
ATTRIBUTES = {
    "comparison": ("compare", with_attribute("comparison_direction", lambda text: text[:-3] + "LT>"), None),
    "window reversal": ("convolution", flipped_kernel, None),
    "permutation": ("transpose", reshaped_not_transposed, None),
    "start indices": ("slice", slice_from_zero, lambda op: any(op.attributes["start_indices"])),
    "initial value": ("reduce", wrong_identity, lambda op: len(op.results) == 1),
    "operand order": ("concatenate", lambda op, *parts: editing.copy_of(op, parts[::-1]), None),
    "epsilon": ("add", larger_epsilon, has_epsilon),
}
VALUES = {name: (name, swapped, None) for name in SWAPS}
VALUES |= {f"{name}'s remainder": (name, last_column_lost, None) for name in ("dot_general", "convolution", "gather")}
VALUES |= {f"{name}'s scale": (name, slightly_high, None) for name in ("dot_general", "exponential", "rsqrt", "tanh")}


def name_of(op):
    return op.name.removeprefix("stablehlo.")


def only_user(op):
    users = [use.owner.operation for use in op.results[0].uses]
    return name_of(users[0]) if len(users) == 1 else None


def elements(op):
    return int(np.prod(op.results[0].type.shape))


def candidates(module, edit):
    name, _, applies = (VALUES | ATTRIBUTES)[edit]
    found = operations_in(module.operation, f"stablehlo.{name}")
    floats = [op for op in found if editing.is_outside_reductions(op) and op.results[0].type.rank]
    floats = [op for op in floats if name == "compare" or editing.dtype_of(op.results[0]).is_floating_point]
    return list(filter(applies, floats))


@dataclass(frozen=True)
class Mutant:
    kind: str
    edit: str
    choose: Callable = list  # from the ops that the edit applies to, those that it hits
    where: str = ""
    cache: object = None

    def __str__(self):
        return f"{self.kind}: {self.edit} {self.where}".strip()

    def hits(self, module):
        return self.choose(candidates(module, self.edit))

    def nodes_hit(self, module):
        return {modules.node_of(op) for op in self.hits(module)}

    def edited(self, artifact):
        module = serializing.from_portable(artifact)
        name, edit, _ = (VALUES | ATTRIBUTES)[self.edit]
        hit = set(self.hits(module))
        editing.rewrite(module, {name: lambda op, *operands: edit(op, *operands) if op in hit else None})
        return serializing.portable(module)

    def __call__(self, artifact, arrays):
        return backends.load(self.edited(artifact), "cpu", cache=self.cache)(arrays)


@dataclass(frozen=True)
class DroppedUpdate:
    """Gives one piece of state back as it came."""

    state: str
    cache: object = None
    kind = "dropped update"

    def __str__(self):
        return f"{self.kind}: {self.state}"

    def places(self, module):
        main = modules.main_of(module)
        names = [
            [row["fxhlo.name"].value for row in attributes.read(main, side)] for side in ("arg_attrs", "res_attrs")
        ]
        return [side.index(self.state) for side in names] if self.state in names[1] else None

    def nodes_hit(self, module):
        end = modules.terminator(modules.main_of(module).regions[0])
        return {modules.node_of(end.operands[self.places(module)[1]].owner)}

    def __call__(self, artifact, arrays):
        results = backends.load(artifact, "cpu", cache=self.cache)(arrays)
        if places := self.places(serializing.from_portable(artifact)):
            results[places[1]] = arrays[places[0]]
        return results


def mutants(module, state, seed):
    """One of each kind that the module has room for, without end."""
    chance = random.Random(seed)

    # A wrong comparison can give a loop a bound that it never reaches, and these back ends run in our own process.
    left_out = {"comparison"} if "stablehlo.while" in modules.op_counts(module) else set()

    def site(table):
        edit = chance.choice([edit for edit in table if edit not in left_out and candidates(module, edit)])
        return edit, chance.choice(candidates(module, edit))

    while True:
        yield Mutant("one op swapped", site(VALUES)[0])

        edit, op = site(VALUES | ATTRIBUTES)
        kind = str(op.results[0].type)
        where, choose = chance.choice(
            [
                ("first", lambda ops: ops[:1]),
                ("second", lambda ops: ops[1:2]),
                ("last", lambda ops: ops[-1:]),
                (f"first {kind}", lambda ops, kind=kind: [op for op in ops if str(op.results[0].type) == kind][:1]),
            ]
        )
        yield Mutant("one use only", edit, choose, where)

        fused = [(edit, op) for edit in VALUES for op in candidates(module, edit) if only_user(op) in SWAPS]
        across = [
            pair
            for pair in fused
            if modules.node_of(pair[1]) != modules.node_of(next(iter(pair[1].results[0].uses)).owner)
        ]
        edit, op = chance.choice(across or fused)
        user = only_user(op)
        yield Mutant(
            "only when fused", edit, lambda ops, user=user: [op for op in ops if only_user(op) == user], f"into {user}"
        )

        edit, op = site(VALUES)
        size = elements(op)
        yield Mutant(
            "only above a size", edit, lambda ops, size=size: [op for op in ops if elements(op) >= size], f"from {size}"
        )

        yield Mutant("wrong attribute", site(ATTRIBUTES)[0])
        if state:
            yield DroppedUpdate(chance.choice(sorted(state)))
