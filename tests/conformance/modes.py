"""The ways in which an entry is tried: a dtype, and a form of the call."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from fxhlo.adapters.operator_database import FOREACH, OPERATORS, Case

from .compare import value_difference
from .outcomes import Status, Verdict
from .unique_forms import UNIQUE_FORMS


def export_static(case):
    return torch.export.export(case.module(), case.fresh_tensors())


def export_dynamic(case):
    tensors = case.fresh_tensors()
    axes = tuple([torch.export.Dim.AUTO] * tensor.ndim for tensor in tensors)
    return torch.export.export(case.module(), tensors, dynamic_shapes=(axes,) if tensors else None)


def export_decomposed(case):
    return export_static(case).run_decompositions()


def export_traced(case):
    """torch.export does not follow autograd, so make_fx writes the backward ops down first."""
    graph = make_fx(lambda *tensors: case(*tensors), tracing_mode="fake")(*case.fresh_tensors())
    return torch.export.export(graph, case.fresh_tensors())


def in_place(entry, case):
    return replace(case, function=entry.inplace_variant)


def with_out(entry, case):
    result = case(*case.fresh_tensors())
    out = pytree.tree_map(torch.ones_like, result)
    writing = replace(case, kwargs=case.kwargs | {"out": tuple(out) if isinstance(out, tuple) else out})
    if value_difference(writing(*writing.fresh_tensors()), result):
        raise Verdict(Status.LEFT_OUT, "eager does not write its result")  # as `ihfftn` over one axis
    return writing


def gradient(entry, case):
    """The product of fixed random cotangents with the Jacobian, for each input that has one."""
    if entry.name in UNIQUE_FORMS and UNIQUE_FORMS[entry.name].changes_gradient:
        raise Verdict(Status.LEFT_OUT, "the gradient of a result that is not unique")

    def forward(tensors, differentiable):
        inputs = [x.detach().requires_grad_(i in differentiable) for i, x in enumerate(tensors)]
        results = pytree.tree_leaves(case(*inputs))
        return [inputs[i] for i in differentiable], [y for y in results if getattr(y, "requires_grad", False)]

    def backward(tensors, cotangents, differentiable):
        with torch.enable_grad():
            inputs, results = forward(tensors, differentiable)
            return [x for x in torch.autograd.grad(results, inputs, cotangents, allow_unused=True) if x is not None]

    floats = [i for i, x in enumerate(case.tensors) if x.is_floating_point()]
    # Ops refuse a gradient for some of their tensors, such as class weights and running statistics.
    for differentiable in (floats, floats[:1]):
        try:
            cotangents = [torch.randn_like(y) for y in forward(case.fresh_tensors(), differentiable)[1]]
            backward(case.fresh_tensors(), cotangents, differentiable)
        except RuntimeError:
            continue
        if cotangents:
            return Case(backward, (case.tensors, cotangents, differentiable), {})
    raise Verdict(Status.LEFT_OUT, "no gradient")


@dataclass(frozen=True)
class Mode:
    summary: str
    dtype: torch.dtype = torch.float32
    required: int | None = None  # the percentage of entries that must pass
    database: dict = field(default_factory=lambda: OPERATORS)
    applies: Callable = lambda entry: True
    form: Callable = lambda entry, case: case
    export: Callable = export_static
    is_bounded: bool = False

    def names(self, count=None):
        """All of them, or a seeded sample."""
        names = [
            name
            for name, entry in self.database.items()
            if self.dtype in entry.supported_dtypes("cpu") and self.applies(entry)
        ]
        return names if count is None else random.Random(self.summary).sample(names, min(count, len(names)))


def _has_in_place(entry):
    return entry.inplace_variant is not None


def _of_dtype(dtype, required):
    return Mode(f"{str(dtype).removeprefix('torch.')} samples", dtype, required)


MODES = {
    "float32": _of_dtype(torch.float32, 97),
    "int64": _of_dtype(torch.int64, 97),
    "bfloat16": _of_dtype(torch.bfloat16, 97),
    "bool": _of_dtype(torch.bool, 95),
    "uint8": _of_dtype(torch.uint8, 95),
    "float16": _of_dtype(torch.float16, 95),
    "float64": _of_dtype(torch.float64, 95),
    "complex64": _of_dtype(torch.complex64, 95),
    "dynamic": Mode(
        "every axis dynamic that export allows, also run at a second size", required=90, export=export_dynamic
    ),
    "bounded": Mode(
        "the same as one [static module](dynamic-shapes.md#bounds), with NaN in the padding",
        required=95,
        export=export_dynamic,
        is_bounded=True,
    ),
    "decomposed": Mode("the graph in core ATen, after `run_decompositions()`", export=export_decomposed),
    "inplace": Mode("the in-place form", applies=_has_in_place, form=in_place),
    "out": Mode("the `out=` form", applies=lambda entry: entry.supports_out, form=with_out),
    "gradient": Mode(
        "the backward ops that autograd emits",
        applies=lambda entry: entry.supports_autograd,
        form=gradient,
        export=export_traced,
    ),
    "foreach": Mode("the `_foreach` ops", database=FOREACH),
    "foreach-inplace": Mode("their in-place forms", database=FOREACH, applies=_has_in_place, form=in_place),
}
