"""`torch.cond` and its kin as the Python that they stand for, which autograd follows, and `flex_attention`."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.utils import checkpoint

from fxhlo.adapters import tracing
from fxhlo.adapters.patching import intercepted, redirected
from fxhlo.adapters.torch_internals import pytree
from fxhlo.tracing.blocks import Loop
from fxhlo.tracing.joining import RESULT
from fxhlo.tracing.plan import Site
from fxhlo.tracing.questions import Questions
from fxhlo_maps.errors import UnsupportedError


@contextlib.contextmanager
def allowed(paths: Questions) -> Iterator[None]:
    replacements: dict[str, Any] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan, "map": _map}
    with contextlib.ExitStack() as undo:
        for name, function in replacements.items():
            undo.enter_context(redirected(tracing.control_flow(name), functools.partial(function, paths)))
        undo.enter_context(redirected(flex.flex_attention, _flex_attention))
        undo.enter_context(intercepted(checkpoint.CheckpointFunction, "apply", _checkpoint))
        undo.enter_context(tracing.calling_marked_regions())
        yield


def _site(name: str, body: Callable[..., Any]) -> Site:
    code = getattr(body, "__code__", None)
    return Site("op", f"{name} in {code.co_filename}", code.co_firstlineno) if code else Site("op", name)


def _cond(paths: Questions, _: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    def branch() -> Any:
        return (true_fn if pred else false_fn)(*operands)

    site = _site("cond", true_fn)
    return branch() if site in paths.plan.dropped else paths.call(site, branch, true_fn, false_fn, operands)


def _while_loop(paths: Questions, _: Any, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    site, carried = _site("while_loop", body_fn), carried_inputs
    if site in paths.plan.dropped or paths.plan.is_single:
        while cond_fn(*carried):
            carried = body_fn(*carried)
        return carried
    loop = Loop(paths, site, {RESULT: tuple(carried)}, (cond_fn, body_fn), sys._getframe())
    while loop.again():
        with loop:
            loop.begin()
            if not cond_fn(*loop.result):
                raise loop.leaving(False)
            raise loop.returning(tuple(body_fn(*loop.result)))
    return type(carried_inputs)(loop.result)


def _scan(paths: Questions, _: Any, combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False) -> Any:
    carried, rows, steps = init, [], range(pytree.tree_leaves(xs)[0].shape[dim])
    for step in steps[::-1] if reverse else steps:
        carried, row = combine_fn(carried, pytree.tree_map(lambda x, at=step: x.select(dim, at), xs))
        rows.append(row)

    def stacked(*parts: Any) -> Any:
        if parts[0] is None:
            return None
        whole = torch.stack(parts[::-1] if reverse else parts)
        return whole.movedim(0, dim) if dim < whole.dim() else whole

    return carried, pytree.tree_map(stacked, *rows)


def _map(paths: Questions, _: Any, f: Any, xs: Any, *args: Any) -> Any:
    return _scan(paths, None, lambda nothing, x: (nothing, f(x, *args)), None, xs)[1]


def _checkpoint(apply: Any, function: Callable[..., Any], keeps_draws: bool, *args: Any) -> Any:
    """The reentrant form. It need not keep the generator's state, since a draw in a backward pass is refused."""
    if not (torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in args)):
        with torch.no_grad():
            return function(*args)
    return apply(function, False, *args)


def _flex_attention(
    _: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """As in eager, the mask's blocks count for nothing, and its function for all."""
    if return_aux is not None and return_aux.max_scores:
        raise UnsupportedError("flex_attention cannot give its max_scores")
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) if enable_gqa else x for x in (key, value))
    wide = torch.promote_types(query.dtype, torch.float32)
    scores = (query.to(wide) @ key.to(wide).mT) * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)

    def modified(score: Tensor, *position: Tensor) -> Tensor:
        score = score_mod(score, *position) if score_mod else score
        return torch.where(block_mask.mask_mod(*position), score, -math.inf) if block_mask is not None else score

    for axis in reversed(range(4)):
        modified = torch.vmap(modified, (0, *(0 if other == axis else None for other in range(4))))
    with tracing.indexing_under_vmap():
        scores = modified(scores, *(torch.arange(size, device=scores.device) for size in scores.shape)).to(wide)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    result = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0).to(query.dtype) @ value
    if return_aux is not None:
        return result, flex.AuxOutput(scores.logsumexp(-1) if return_aux.lse else None)
    return (result, scores.logsumexp(-1)) if return_lse else result
