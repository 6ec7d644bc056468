"""One of the two processes of test_distributed.py. It takes the coordinator's address and its own number."""

import functools
import sys

import jax
import jaxlib._jax
import pytest
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn

import fxhlo
from support import assert_same
from training_support import Loss, assert_same_weights, eager_gradients, eager_step


def join(address, number):
    """Keeps all traffic on the loopback address: Gloo would use the host's name, and JAX would look for a cluster."""
    gloo = jaxlib._jax.make_gloo_tcp_collectives
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, number, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def main(address, number):
    join(address, number)
    mesh = jax.make_mesh((4,), ("data",))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), Loss(lambda y: y.sin().mean()))
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), torch.randn(4, 8, 3)
    whole = fxhlo.export_training_step(model, optimizer, (batches[0],))
    specs = {"input": P("data"), "0.weight": P("data")}

    with pytest.raises(fxhlo.InputError, match=r"0\.weight differs between processes"):
        whole.with_weights({"0.weight": model[0].weight + number}).shard(mesh, specs)
    step = whole.shard(mesh, specs)
    with pytest.raises(fxhlo.InputError, match="input differs between processes; give every process the whole batch"):
        step(batches[number])

    for x in batches[1:]:
        assert_same(step(x), eager_step(model, optimizer, x))
    assert_same_weights(step, model)
    assert "all-reduce" in step.compiled_text(x)

    # Through JAX, each process reads its own rows only.
    weights, fn = step.to_jax()
    rows = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), x.chunk(2)[number].numpy())
    loss, _ = jax.jit(fn)(weights, rows)
    assert_same(torch.tensor(loss.item()), eager_gradients(model, (x,))[0])
    print(f"process {jax.process_index()} ran on {jax.local_device_count()} of {jax.device_count()} devices")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
