import jax
import pytest
import torch

# The models are tiny and the workers already fill the cores.
torch.set_num_threads(1)
# For the tests of sharding. Every other program runs on the first.
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the .mlir files in tests/golden")


@pytest.fixture(autouse=True)
def seeded():
    """Give each test the same random numbers, whatever ran before it."""
    torch.manual_seed(0)
