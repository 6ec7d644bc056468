import contextlib
import gc
import re

import jax
import pytest
import torch
from torch.utils import _pytree as pytree

from support import compiling_quickly

# The models are tiny and the workers already fill the cores.
torch.set_num_threads(1)
# Tracing makes many objects, and each full collection walks all of torch.
gc.set_threshold(50_000, 20, 20)
# For the tests of sharding. Every other program runs on the first.
jax.config.update("jax_num_cpu_devices", 4)

# These are about what is traced and what is made of a module's results, not about XLA's machine code.
COMPILED_QUICKLY = r"importer/(capture|checking|passes|python_state|tracing|training)/|test_retracing|test_submodules"

# Before 2.13, torch itself traces these wrongly or not at all, and fxhlo refuses them.
NEED_TORCH_2_13 = {
    "it gives unique, bincount and prims.signbit the wrong dtype": (
        "test_unique_in_every_form|test_repeats_and_counts|test_every_overload_matches_eager.2"
    ),
    "it gives an LSTM's state an extra axis": "test_recurrent.py.*LSTM",
    "it ties pooling to the parity of the example's size": (
        r"dynamic-poolings|every_image_size\[(maxima|averages)|test_architectures.py::test_transformers\[resnet"
    ),
    "it fixes a dynamic size": "test_cross_entropy_at_every_size|test_quantiles",
    "it cannot trace the gamma distribution": "test_random.py::test_(\\w+_distributions|counts|draws_are_independent)",
}


def pytest_collection_modifyitems(items):
    if torch.__version__ < "2.13":
        for reason, pattern in NEED_TORCH_2_13.items():
            for item in items:
                if re.search(pattern, item.nodeid):
                    item.add_marker(pytest.mark.skip(reason=f"torch {torch.__version__}: {reason}"))


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the .mlir files in tests/golden")


@pytest.fixture(autouse=True)
def seeded():
    """Give each test the same random numbers, whatever ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def quick_compiler(request):
    with compiling_quickly() if re.search(COMPILED_QUICKLY, request.node.nodeid) else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def no_lasting_caches():
    """The exporters of transformers register its caches as pytrees, which changes how later tests see them."""
    known = set(pytree.SUPPORTED_NODES)
    yield
    for kind in pytree.SUPPORTED_NODES.keys() - known:
        if kind.__module__.startswith("transformers") and not issubclass(kind, dict):
            pytree._deregister_pytree_node(kind)
