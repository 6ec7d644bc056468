"""Attention, softmax, the norms and grouped products."""

import math

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import fxhlo
from support import assert_matches_eager, assert_same

attend = functional.scaled_dot_product_attention


def test_masks_scales_and_shared_heads():
    def model(q, k, v, mask):
        bias = torch.where(mask, 0.5, -math.inf)
        return (
            attend(q, k, v, mask, enable_gqa=True),
            attend(q, k, v[:, :1], bias, enable_gqa=True, scale=-0.3),
            attend(q[:, :2], k[:1], v[:1, ..., :3], is_causal=True),
            attend(q[0, 0], k[0, 0], v[0, 0]),
        )

    def call(batch, queries, keys):
        mask = torch.rand(queries, keys) > 0.4
        mask[1] = False
        return torch.randn(batch, 6, queries, 4), *torch.randn(2, batch, 2, keys, 4).clone(), mask

    free = {0: Dim.AUTO, 2: Dim.AUTO}
    assert_matches_eager(model, call(2, 3, 5), call(3, 7, 4), dynamic_shapes=(free, free, free, [Dim.AUTO] * 2))


def test_the_cpu_kernel_gives_its_log_sum_too():
    def kernel(q, mask):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, q.flip(2), q * 2, attn_mask=mask)

    args = torch.randn(1, 2, 3, 4), torch.tensor([[0, 1, -math.inf], [-math.inf] * 3, [0, 0, 0]])
    assert_same(fxhlo.import_graph(make_fx(kernel)(*args), args)(*args), kernel(*args))


def test_softmax_at_the_edges():
    x = torch.tensor([[-math.inf] * 3, [1e30, 0, -math.inf], [math.inf, 0, 1], [math.nan, 0, 1]])
    assert_matches_eager(
        lambda x: (
            x.softmax(1),
            x.log_softmax(-1),
            torch.ops.aten._safe_softmax(x, 1),
            x[1, 1].softmax(0),
            x[:0].softmax(0),
        ),
        (x,),
    )


def test_norms_do_not_cancel_far_from_zero():
    def model(x):
        return functional.layer_norm(x, x.shape[1:]), functional.group_norm(x, 2), functional.instance_norm(x)

    x = torch.randint(-8, 8, (2, 4, 8)) + 4096.0
    assert_same(fxhlo.export(model, (x,))(x), tuple(each.float() for each in model(x.double())))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_are_float32_in_the_module(dtype):
    def model(x):
        return x.softmax(-1), functional.layer_norm(x, [4]), functional.rms_norm(x, [4]), attend(x, x, x), x @ x.mT

    lines = fxhlo.export(model, (torch.randn(1, 2, 3, 4).to(dtype),)).text().splitlines()
    sums = [line for line in lines if "stablehlo.reduce" in line or "dot_general" in line]
    assert len(sums) > 6
    assert all(line.endswith("f32>") for line in sums)


def test_grouped_product_with_idle_experts_and_spare_rows():
    def call(count, ends):
        return torch.randn(count, 8).bfloat16(), torch.randn(4, 8, 16).bfloat16(), torch.tensor(ends, dtype=torch.int32)

    def model(rows, matrices, ends):
        return torch._grouped_mm(rows, matrices, ends)

    program = fxhlo.export(model, call(6, [1, 2, 3, 6]), dynamic_shapes=({0: "rows"}, None, None))
    rows, matrices, ends = call(150, [0, 70, 70, 140])
    expected = torch.cat([rows[:70] @ matrices[1], rows[70:140] @ matrices[3], rows.new_zeros(10, 16)])
    assert_same(program(rows, matrices, ends), expected)
