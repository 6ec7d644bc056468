"""The kinds of node that a check has to tell apart."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxhlo.capture import graphs
from fxhlo.capture.tracing import argument_types, call_key
from fxhlo.checking.compare import is_inexact

aten = torch.ops.aten


def _packets(names: str) -> set[Any]:
    return {getattr(aten, name) for name in names.split()}


_UNINITIALIZED = _packets("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
# Floats in and floats out, with a jump between.
_STEPS = _packets("""floor ceil round trunc fix frac sign sgn heaviside fmod remainder floor_divide angle threshold
    hardshrink threshold_backward hardtanh_backward leaky_relu_backward hardshrink_backward softshrink_backward
    hardsigmoid_backward hardswish_backward fake_quantize_per_tensor_affine fake_quantize_per_channel_affine
    fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask histc""")
_SAMPLERS = _packets("bernoulli multinomial poisson binomial _standard_gamma _sample_dirichlet")
# These read no more of a tensor than its type.
_LIKE = _UNINITIALIZED | _packets("zeros_like ones_like full_like new_zeros new_ones new_full")


def packet_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_uninitialized(node: Node) -> bool:
    return packet_of(node) in _UNINITIALIZED


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def maker(value: Node) -> Node:
    """The op that gives this value, alone or as one of several."""
    return maker(value.args[0]) if is_item(value) else value


def is_float(value: Node) -> bool:
    example = value.meta.get("val")
    return isinstance(example, torch.Tensor) and is_inexact(example.dtype)


def used_results(node: Node) -> Iterator[Node]:
    if isinstance(node.meta.get("val"), list | tuple):
        yield from (each for user in node.users if is_item(user) and user.users for each in used_results(user))
    else:
        yield node


def is_a_step(value: Node) -> bool:
    """Whether this result jumps as floats change, as a mask, an index or a whole number does."""
    node = maker(value)
    if packet_of(node) in _LIKE or not any(map(is_float, node.all_input_nodes)):
        return False
    return not is_float(value) or packet_of(node) in _STEPS or node.kwargs.get("rounding_mode") is not None


def samples(node: Node) -> bool:
    """Whether this draw compares a random number with its operand, and so jumps as that changes."""
    return packet_of(node) in _SAMPLERS


def has_bodies(node: Node) -> bool:
    given = graphs.leaves((node.args, node.kwargs))
    found = (graphs.attribute(each) if isinstance(each, Node) and each.op == "get_attr" else each for each in given)
    return any(isinstance(each, GraphModule) for each in found)


def form_of(node: Node) -> Any:
    """Equal for nodes that give the same module."""
    if has_bodies(node) or any(each.op == "get_attr" for each in node.all_input_nodes):
        return node
    return graphs.site_of(node).op, node.target, repr(call_key(argument_types((node.args, node.kwargs))))
