"""Random inputs for a model that comes without any, and the search for those that it takes."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from fxhlo.adapters.torch_internals import pytree
from fxhlo_tools.errors import CommandError, first_line
from fxhlo_tools.flags import Place
from fxhlo_tools.model import Axis, Model

Sizes = dict[str, int]
Keywords = dict[str, Any]
Recipe = Callable[[Sizes], Keywords]

# A width that no setting gives starts as one of these primes, and is then read from the first layer that it reaches.
_UNKNOWN_WIDTHS = (37, 41, 43, 47, 53, 59, 61, 67, 71, 73, 79, 83)


class Maker:
    """Makes tensors for one model. They are the same on each run."""

    def __init__(self, module: torch.nn.Module, configs: Iterable[Any]) -> None:
        self.module, self.configs = module, list(configs)
        parameters = inspect.signature(module.forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.accepted = [each.name for each in named]
        self.required = [each.name for each in named if each.default is each.empty]
        self.dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
        self._widths: dict[str, int] = {}
        self._generator = torch.Generator()
        self.called: set[torch.nn.Module] = set()  # by the last call
        self._furthest: tuple[int, str] = -1, ""

    def restart(self) -> None:
        self._generator.manual_seed(0)

    def setting(self, *names: str, default: Any = None, within: Iterable[Any] = ()) -> Any:
        """The first of these settings that the configuration, or a part of it, has."""
        values = (_read(part, name) for part in list(within) or self.configs for name in names)
        return next((value for value in values if value is not None), default)

    def width(self, name: str) -> int:
        """The size of this input's features."""
        return self._widths.setdefault(name, _UNKNOWN_WIDTHS[len(self._widths) % len(_UNKNOWN_WIDTHS)])

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._generator).to(self.dtype)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=self._generator).to(self.dtype)

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def call(self, function: Callable[..., Any], make: Callable[[], Keywords]) -> Any:
        """Calls the model, or a method of it, and again for each width that it learns."""
        while True:
            self.called.clear()
            inputs, before = make(), dict(self._widths)
            try:
                with self._learning_widths(), torch.no_grad(), torch.random.fork_rng(devices=[]):
                    return function(**inputs)
            except Exception:
                if self._widths.items() <= before.items():
                    raise

    def failure_of(self, make: Callable[[], Keywords]) -> Exception | None:
        """Calls the model."""
        try:
            self.call(self.module, make)
        except Exception as error:
            if len(self.called) > self._furthest[0]:
                self._furthest = len(self.called), f"{type(error).__name__}: {first_line(error)}"
            return error
        return None

    def refusal(self, source: str, detail: str = "") -> CommandError:
        """With the error of the call that got furthest."""
        return CommandError(
            f"{source}: no example input is known for {type(self.module).__name__}{detail} ({self._furthest[1]}); "
            "return the model and its inputs from a function, and name that as file.py:function"
        )

    @contextlib.contextmanager
    def _learning_widths(self) -> Iterator[None]:
        def look(layer: torch.nn.Module, args: tuple[Any, ...]) -> None:
            self.called.add(layer)
            if not (args and isinstance(args[0], torch.Tensor) and args[0].ndim):
                return
            if isinstance(layer, torch.nn.modules.conv._ConvNd):
                given, wanted = args[0].shape[1], layer.in_channels
            elif isinstance(layer, torch.nn.Linear):
                given, wanted = args[0].shape[-1], layer.in_features
            elif "Norm" in type(layer).__name__ and isinstance(scale := getattr(layer, "weight", None), torch.Tensor):
                given, wanted = args[0].shape[1 if hasattr(layer, "affine") else -1], scale.shape[-1]
            else:
                return
            for name, width in self._widths.items():
                if width == given != wanted and width in _UNKNOWN_WIDTHS:
                    self._widths[name] = wanted

        with torch.nn.modules.module.register_module_forward_pre_hook(look):
            yield


def _read(config: Any, name: str) -> Any:
    with contextlib.suppress(Exception):  # some are properties, which raise for a model that has no such thing
        return config.get(name) if isinstance(config, Mapping) else getattr(config, name)


def note_missing(source: str, weights: Collection[str], note: Callable[[str], None]) -> None:
    if weights:
        note(f"{source} lacks {len(weights)} of its weights, such as {min(weights)}; those are random.")


def pair(size: Any) -> tuple[int, int]:
    """A height and a width, from any of the ways in which a configuration gives them."""
    if isinstance(size, Mapping):
        return size["height"], size["width"]
    return (size[-2:][0], size[-1]) if isinstance(size, list | tuple) else (size, size)


def padding_mask(batch: int, length: int) -> torch.Tensor:
    """The last row is padded by a quarter, since a mask of ones would hide a fault in masking."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1:, max(length * 3 // 4, 1) :] = 0
    return mask


def as_model(module: torch.nn.Module, recipe: Recipe, sizes: Sizes, shapes: Recipe | None = None) -> Model:
    """An axis gets the name of the one size that it follows. `shapes` is the recipe, or a quicker one."""
    example = Model(module, (), recipe(sizes))
    found: dict[Place, list[Axis]] = {}
    for name, size in sizes.items():
        once, twice = (_shapes(module, (shapes or recipe)(sizes | {name: size + more})) for more in (1, 2))
        for key, tensor in example.tensors().items():
            for index, (a, b, c) in enumerate(zip(tensor.shape, once.get(key, ()), twice.get(key, ()))):
                if c - b == b - a > 0:
                    found.setdefault(Place(key, index), []).append(Axis(name, b - a, a - (b - a) * size))
    axes = {place: each[0] for place, each in found.items()}

    def make_inputs(given: Sizes) -> Any:
        return (), recipe(sizes | given)

    return Model(module, (), example.kwargs, axes=axes, make_inputs=make_inputs)


def _shapes(module: torch.nn.Module, inputs: Keywords) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in Model(module, (), inputs).tensors().items()}


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]
