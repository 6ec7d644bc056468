import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam, AdamW, lr_scheduler

import fxhlo
from support import assert_same
from training_support import Loss, assert_same_weights, eager_step


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Linear(4, 4)
        self.frozen, self.unused = nn.Linear(4, 4).requires_grad_(False), nn.Linear(2, 2)
        self.last.weight = self.first.weight

    def forward(self, x, labels):
        return functional.cross_entropy(self.last(self.frozen(self.norm(self.first(x)).tanh())), labels)


def batch(size=8):
    return torch.randn(size, 4), torch.randint(0, 4, (size,))


def pair(make_optimizer, model=None, **options):
    """A step and its optimiser, and an eager model and optimiser that start alike."""
    model = model or Net()
    reference, optimizer = copy.deepcopy(model), make_optimizer(model.parameters())
    step = fxhlo.export_training_step(model, optimizer, batch(), **options)
    return step, optimizer, reference, make_optimizer(reference.parameters())


def follow(step, reference, optimizer, count=3, size=8):
    for _ in range(count):
        args = batch(size)
        assert_same(step(*args), eager_step(reference, optimizer, *args))
    assert_same_weights(step, reference)


OPTIMIZERS = {
    "sgd": functools.partial(SGD, lr=0.1),
    "momentum": functools.partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01, dampening=0.3),
    "nesterov": functools.partial(SGD, lr=0.01, momentum=0.8, nesterov=True, maximize=True),
    "adamw": functools.partial(AdamW, lr=0.02, weight_decay=0.1),
    "adam": functools.partial(Adam, lr=0.02, betas=(0.0, 0.5), weight_decay=0.1, amsgrad=True, eps=1e-3),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_follow_eager_and_load_back(name):
    model = Net()
    before = copy.deepcopy(model.state_dict())
    step, optimizer, reference, eager = pair(OPTIMIZERS[name], model)
    follow(step, reference, eager, count=20)
    assert_same(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(step.optimizer_state_dict()["state"], eager.state_dict()["state"])

    model.load_state_dict(step.weights)
    optimizer.load_state_dict(step.optimizer_state_dict())
    args = batch()
    assert_same(eager_step(model, optimizer, *args), eager_step(reference, eager, *args))
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_an_optimiser_that_has_stepped_is_resumed(name):
    model = Net()
    optimizer = OPTIMIZERS[name](model.parameters())
    for frozen in (True, False):  # so that the parameters differ in their number of steps
        model.norm.requires_grad_(not frozen)
        eager_step(model, optimizer, *batch())
    follow(fxhlo.export_training_step(model, optimizer, batch()), model, optimizer)


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("name", ["nesterov", "adamw"])
def test_a_scheduler_drives_every_group_with_one_executable(name):
    def grouped(parameters):
        first, *rest = parameters
        return OPTIMIZERS[name]([{"params": [first], "weight_decay": 0.0}, {"params": rest[1:]}])

    step, optimizer, reference, eager = pair(grouped)
    schedulers = [lr_scheduler.OneCycleLR(each, [0.1, 0.03], total_steps=8) for each in (optimizer, eager)]
    for _ in range(7):
        follow(step, reference, eager, count=1)
        for scheduler in schedulers:
            scheduler.step()
    assert len(step._runtime.executables) == 1


def test_the_state_stays_on_the_device_and_is_updated_in_place():
    step, *_ = pair(OPTIMIZERS["adamw"])
    state = step.signature.state
    assert {"first.weight", "first.weight.exp_avg", "norm.running_var", "optimizer.0.step"} <= state.keys()
    assert not [name for name in state if name.startswith(("frozen", "unused"))]
    assert step.text().count("tf.aliasing_output") == len(state)
    assert "f64" not in step.text()

    def address():
        return step._runtime.store.arrays(["first.weight.exp_avg"])[0].unsafe_buffer_pointer()

    before = address()
    step(*batch())
    assert address() == before


def test_dynamic_batch_specialize_and_reset():
    shapes = [{0: "batch"}, {0: "batch"}]
    step, optimizer, reference, eager = pair(OPTIMIZERS["momentum"], dynamic_shapes=shapes)
    start = copy.deepcopy(reference)
    follow(step, reference, eager, size=5)
    fixed = step.specialize(batch=6)
    optimizer.param_groups[0]["lr"] = eager.param_groups[0]["lr"] = 0.5
    follow(fixed, reference, eager, size=6)
    step.reset()
    assert_same_weights(step, start)
    assert step.optimizer_state_dict()["state"] == {}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.complex64])
def test_other_dtypes(dtype):
    model, x = Loss(lambda x, w: (x * w).abs().sum(), w=torch.randn(6, dtype=dtype)), torch.randn(6, dtype=dtype)
    optimizer = AdamW(model.parameters(), lr=0.05, fused=dtype == torch.bfloat16)  # which rounds once, as we do
    step = fxhlo.export_training_step(model, optimizer, (x,))
    for _ in range(3):
        assert_same(step(x), eager_step(model, optimizer, x))
    assert_same_weights(step, model, **({"rtol": 1e-12, "atol": 0} if dtype == torch.float64 else {}))


def test_a_parameter_that_the_forward_pass_writes_to():
    def clamped(x, w):
        with torch.no_grad():
            w.clamp_(-0.5, 0.5)
        return (x * w).sum()

    model, x = Loss(clamped, w=torch.randn(6)), torch.randn(6)
    optimizer = SGD(model.parameters(), lr=0.3)
    step = fxhlo.export_training_step(model, optimizer, (x,))
    for _ in range(2):
        assert_same(step(x), eager_step(model, optimizer, x))
    assert_same_weights(step, model)


@pytest.mark.parametrize(("key", "value"), [("nesterov", True), ("weight_decay", 0.1), ("momentum", 0), ("params", [])])
def test_a_change_that_the_module_cannot_follow_is_refused(key, value):
    model, x = Loss(lambda x, w: (x * w).sum(), w=torch.ones(2)), torch.ones(2)
    optimizer = SGD(model.parameters(), lr=0.1, momentum=0.9)
    step = fxhlo.export_training_step(model, optimizer, (x,))
    optimizer.param_groups[0][key] = value
    with pytest.raises(fxhlo.InputError, match=f"{key} has changed in group 0"):
        step(x)
    assert_same_weights(step, model)


@pytest.mark.parametrize("name", ["frozen", "norm"])
def test_freezing_or_unfreezing_after_the_import_is_refused(name):
    model = Net()
    optimizer = SGD([{"params": layer.parameters()} for layer in (model.frozen, model.norm)])
    step = fxhlo.export_training_step(model, optimizer, batch())
    model.get_submodule(name).requires_grad_(name == "frozen")
    with pytest.raises(fxhlo.InputError, match=f"{name}.weight has been frozen or unfrozen"):
        step(*batch())


def test_the_rate_changes_through_the_optimiser_and_once_loaded_through_the_weights(tmp_path):
    step, optimizer, reference, eager = pair(OPTIMIZERS["adamw"])
    with pytest.raises(fxhlo.InputError, match=r"reads optimizer\.0\.lr from its optimiser"):
        step.with_weights({"optimizer.0.lr": torch.tensor(0.1)})
    step = step.with_weights(reference.state_dict())
    optimizer.param_groups[0]["lr"] = eager.param_groups[0]["lr"] = 0.1
    follow(step, reference, eager)
    step.save(tmp_path / "step")
    eager.param_groups[0]["lr"] = 0.03
    follow(fxhlo.load(tmp_path / "step").with_weights({"optimizer.0.lr": torch.tensor(0.03)}), reference, eager)


def test_a_rate_that_is_baked_in_cannot_change():
    step, optimizer, reference, eager = pair(OPTIMIZERS["sgd"], weights="constants")
    follow(step, reference, eager)
    optimizer.param_groups[0]["lr"] = 0.2
    with pytest.raises(fxhlo.InputError, match="lr has changed"):
        step(*batch())


def test_optimisers_that_are_refused():
    class Clipping(SGD):
        pass

    model = Net()
    hooked = SGD(model.parameters())
    hooked.register_step_post_hook(lambda *args: None)
    refused = {
        "not RMSprop": torch.optim.RMSprop(model.parameters()),
        "not Clipping": Clipping(model.parameters()),
        "step post-hooks": hooked,
        "differentiable": SGD(model.parameters(), differentiable=True),
        "not among the model's parameters": SGD(Net().parameters()),
    }
    for message, optimizer in refused.items():
        with pytest.raises(fxhlo.UnsupportedError, match=message):
            fxhlo.export_training_step(model, optimizer, batch())
    with pytest.raises(TypeError, match="expected a torch.optim.Optimizer"):
        fxhlo.export_training_step(model, batch(), None)
