"""The backward ops that autograd emits, in graphs from make_fx."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import fxhlo
from support import assert_same

aten = torch.ops.aten


def assert_gradients_match(model, *calls):
    """The gradient of each result by every floating input. Several calls make the graph symbolic."""

    def gradients(*args):
        args = [x.detach().requires_grad_(x.is_floating_point()) for x in args]
        leaves = [x for x in args if x.requires_grad]
        found = [torch.autograd.grad(y, leaves, y.detach().cos(), True, allow_unused=True) for y in model(*args)]
        return [each for group in found for each in group if each is not None]

    graph = make_fx(gradients, tracing_mode="symbolic" if calls[1:] else "fake")(*calls[0])
    program = fxhlo.import_graph(graph, calls[0])
    for args in calls:
        assert_same(program(*args), gradients(*args))


def doubles(*shapes):
    return tuple(torch.randn(shape, dtype=torch.float64) for shape in shapes)


def convolutions(x, w, bias):
    yield F.conv2d(x, w, bias, (2, 3), (0, 4), (1, 2), groups=2)
    yield F.conv2d(x[:, :2], w, None, 1, 1)
    yield F.conv2d(x, w[:, :1], None, 2, groups=4)
    yield F.conv_transpose2d(x, w, bias, (2, 3), (1, 2), (1, 2), groups=2)
    yield F.conv_transpose2d(x, w, None, 1, 0, (2, 1), dilation=3)


def poolings(x, w, bias):
    yield F.max_pool2d(x.round(), 3, 2, 1, ceil_mode=True) + F.max_pool2d(x, 3, 2, 1, ceil_mode=True)
    yield F.avg_pool2d(x, (3, 4), 2, 1, ceil_mode=True, count_include_pad=False)
    yield F.avg_pool3d(x, 2, 3, divisor_override=3)
    yield F.adaptive_avg_pool2d(x, (3, 17))
    yield F.adaptive_max_pool2d(x, (3, 4))


def resizings(x, w, bias):
    yield F.interpolate(x, (5, 11), mode="nearest-exact")
    yield F.interpolate(x, scale_factor=2)
    yield F.interpolate(x, scale_factor=1.5, mode="bilinear")
    yield F.interpolate(x, (5, 11), mode="bicubic", align_corners=True)
    yield F.interpolate(x, (3, 11), mode="bilinear", antialias=True)
    yield F.pad(x, (3, -1, 1, 2), "reflect")
    yield F.pad(x, (3, -1, 1, 2), "replicate")


def norms(x, w, bias):
    yield F.layer_norm(x.transpose(1, 3), [4], bias, bias * 2)
    yield F.rms_norm(x.transpose(1, 3), [4], bias, 1e-3)
    yield F.group_norm(x, 2, bias, bias * 2)
    yield F.batch_norm(x, None, None, bias, bias * 2, training=True)
    yield F.batch_norm(x, bias.detach(), bias.detach().exp(), bias, None)
    yield x.softmax(1) + x.log_softmax(2)


@pytest.mark.parametrize("model", [convolutions, poolings, resizings, norms])
@pytest.mark.parametrize(
    "shapes",
    [[(2, 4, 8, 7)], pytest.param([(5, 4, 8, 7), (3, 4, 11, 9)], marks=pytest.mark.slow)],
    ids=["static", "dynamic"],
)
def test_image_ops(model, shapes):
    assert_gradients_match(model, *(doubles(shape, (4, 2, 3, 2), (4,)) for shape in shapes))


@pytest.mark.parametrize("space", [(4, 5), (2, 3, 4)])
def test_grid_sampling(space):
    def model(x, grid):
        for mode in ("bilinear", "nearest", "bicubic")[: 5 - len(space)]:
            for padding, align in [("zeros", False), ("border", True), ("reflection", False)]:
                yield F.grid_sample(x, grid * 2, mode, padding, align)

    assert_gradients_match(model, doubles((2, 2, *space), (2, *[3] * len(space), len(space))))


def test_attention_with_shared_heads_and_a_row_that_is_masked_whole():
    def model(query, key, value, mask):
        yield F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        yield F.scaled_dot_product_attention(query[:, :2], key, value, is_causal=True, scale=0.3)

    mask = (torch.rand(5, 6) < 0.7).index_fill(0, torch.tensor(1), False)
    assert_gradients_match(model, (*doubles((2, 4, 5, 8), (2, 2, 6, 8), (2, 2, 6, 8)), mask))


def test_embeddings():
    def model(table, weights, ids, offsets):
        yield F.embedding(ids.view(2, 4), table, padding_idx=1, scale_grad_by_freq=True)
        yield F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=1)
        yield F.embedding_bag(ids, table, offsets, mode="mean", padding_idx=1)
        yield F.embedding_bag(ids, table, offsets, mode="max", include_last_offset=True)

    ids, offsets = torch.tensor([1, 4, 4, 0, 1, 2, 4, 3]), torch.tensor([0, 1, 1, 5, 8])
    assert_gradients_match(model, (*doubles((6, 3), (8,)), ids, offsets))


def test_determinants_whichever_way_the_matrix_lies_in_memory():
    assert_gradients_match(lambda a: [a.det(), a.mT.det(), a.slogdet()[1]], doubles((2, 3, 3)), doubles((3, 4, 4)))


def test_a_trace_that_reads_a_whole_shape():
    calls = [(*doubles((rows, 5)), torch.randint(5, (rows,))) for rows in (4, 7)]
    assert_gradients_match(lambda x, target: [F.cross_entropy(x, target, label_smoothing=0.1)], *calls)
