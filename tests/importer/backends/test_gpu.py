"""Tensors on a GPU. Where JAX's default device is one, every other test runs its module there too."""

import jax
import pytest
import torch

from support import assert_matches_eager

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_on_the_gpu_keeps_its_state_and_results_there(device):
    if device == "cuda" and jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU()).cuda()
    calls = [(torch.randn(rows, 8, device="cuda"),) for rows in (4, 7, 4)]
    program = assert_matches_eager(
        model, *calls, dynamic_shapes=({0: "n"},), options=dict(device=device), atol=1e-4, rtol=1e-4
    )
    assert program.weights["1.running_mean"].is_cuda


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float64, torch.complex64])
def test_every_kind_of_tensor_crosses(dtype):
    x = torch.arange(25, device="cuda").to(dtype)
    unaligned, transposed = x[1:].view(4, 6), x[:24].view(6, 4).T
    program = assert_matches_eager(lambda x: x.flip(0), (x[:24].view(4, 6),), (transposed,))
    assert program(unaligned).equal(unaligned.flip(0))


def test_a_call_waits_for_the_kernel_that_writes_its_input():
    x = torch.eye(4096, device="cuda")
    program = assert_matches_eager(lambda x: x.sum(), (x,))
    with torch.cuda.stream(torch.cuda.Stream()):
        assert program(x @ x @ x @ x * 2).item() == 2 * 4096
