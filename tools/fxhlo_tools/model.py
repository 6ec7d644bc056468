"""A model with its example inputs, and the names of their axes."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch.export import Dim, ExportedProgram

import fxhlo
from fxhlo import submodules
from fxhlo.adapters.torch_internals import pytree
from fxhlo.capture import Captured, from_exported
from fxhlo.options import Options
from fxhlo.signature.structure import leaf_names
from fxhlo.strategies import capture_model, exported_program
from fxhlo_tools.errors import UsageError
from fxhlo_tools.flags import Place, Sizes

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class Axis(NamedTuple):
    """An axis whose size is `scale * name + offset`."""

    name: str
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Model:
    module: Callable[..., Any] | ExportedProgram
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    # As `fxhlo.export` takes them. An exported program has its own.
    dynamic_shapes: Any = None
    # The axes that have a name, and which of those names vary from call to call.
    axes: Mapping[Place, Axis] = field(default_factory=dict)
    dynamic: frozenset[str] = frozenset()
    # Makes inputs for a size of every name. Without it, other sizes are cut from the example or repeat it.
    make_inputs: Callable[[dict[str, int]], Inputs] | None = None
    # Calls that the user asked for but that could not serve as the example.
    more_inputs: tuple[Inputs, ...] = ()
    # False for an exported program that was saved without its example inputs.
    has_example: bool = True
    # As `Program.bounded` takes them, if the module is to be static.
    bounds: Mapping[str, list[int]] | None = None

    def program(self, **options: Any) -> fxhlo.Program:
        if isinstance(self.module, ExportedProgram):
            program = fxhlo.import_program(self.module, **options)
        else:
            program = fxhlo.export(self.module, self.args, self.kwargs, dynamic_shapes=self.dynamic_shapes, **options)
        return program if self.bounds is None else program.bounded(**self.bounds)

    def captured(self, options: Options) -> Captured:
        if isinstance(self.module, ExportedProgram):
            return from_exported(self.module)
        return capture_model(self.module, self.args, self.kwargs, self.dynamic_shapes, options)

    def exported(self) -> ExportedProgram:
        """The program as torch.export captures it, for tools other than ours."""
        if isinstance(self.module, ExportedProgram):
            return self.module
        return exported_program(self.module, self.args, self.kwargs, self.dynamic_shapes)

    def leaves(self) -> dict[str, Any]:
        """Every input, flattened, by its name in the signature: `x`, `states.0`, `batch.ids`."""
        arguments = dict(zip(self._positional_names(), self.args)) | self.kwargs
        names = [name for root, value in arguments.items() for name in leaf_names(root, pytree.tree_structure(value))]
        return dict(zip(names, pytree.tree_leaves((self.args, self.kwargs)), strict=True))

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: leaf for name, leaf in self.leaves().items() if isinstance(leaf, torch.Tensor)}

    def sizes(self) -> dict[str, int]:
        """The example's size for each name."""
        tensors = self.tensors()
        return {
            axis.name: (tensors[place.input].shape[place.axis] - axis.offset) // axis.scale
            for place, axis in self.axes.items()
        }

    def dynamic_sizes(self) -> dict[str, int]:
        return {name: size for name, size in self.sizes().items() if name in self.dynamic}

    def with_dynamic(self, wanted: Iterable[tuple[Place | None, str]]) -> Self:
        """Apply `--dynamic`."""
        wanted = list(wanted)
        axes = self._name_axes([name for place, name in wanted if place is None])
        axes |= {self._resolve(place): Axis(name) for place, name in wanted if place is not None}
        dynamic = frozenset(name for _, name in wanted)
        model = replace(self, axes=axes, dynamic=dynamic)
        model._check_sizes_agree()
        # A recipe for inputs knows its own names only.
        return model if axes == self.axes else replace(model, make_inputs=None)

    def with_sizes(self, sizes: Sizes) -> Self:
        """Apply `--size`."""
        args, kwargs = self._resized(sizes)
        return replace(self, args=args, kwargs=kwargs)

    def with_dynamic_shapes(self) -> Self:
        """Spell out `dynamic` for `fxhlo.export`."""
        model = self
        # torch.export pins an axis whose example size is 0 or 1.
        small: Sizes = {name: 2 for name, size in self.dynamic_sizes().items() if size < 2}
        if small:
            model = replace(self.with_sizes(small), more_inputs=((self.args, self.kwargs),))
        # The collection goes by identity, and one tensor may stand for two inputs.
        args, kwargs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, (model.args, model.kwargs))
        model, shapes = replace(model, args=args, kwargs=kwargs), torch.export.ShapesCollection()
        for name, tensor in model.tensors().items():
            axes = {at.axis: axis for at, axis in model.axes.items() if at.input == name and axis.name in model.dynamic}
            # An axis that follows a size, as the patches of a batch of images do, is a size of its own in the module.
            shapes[tensor] = {at: axis.name if axis == Axis(axis.name) else Dim.DYNAMIC for at, axis in axes.items()}
        return replace(model, dynamic_shapes=shapes.dynamic_shapes(model.module, model.args, model.kwargs))

    def layer(self, path: str, options: Options) -> "Layer":
        """Apply `--module`."""
        if not self.has_example:
            raise UsageError("--module needs example inputs, and this program was saved without any")
        try:
            part = submodules.cut(self.module, self.args, self.kwargs, self.dynamic_shapes, path, options)
        except submodules.PathError as error:
            raise UsageError(f"--{error}") from error
        more_inputs = tuple(_inputs_of(path, self, call) for call in self.more_inputs)
        dynamic = self.dynamic if part.dynamic_shapes else frozenset()
        return Layer(
            part.module,
            tuple(part.args),
            part.kwargs,
            part.dynamic_shapes,
            {},
            dynamic,
            more_inputs=more_inputs,
            bounds=self.bounds,
            whole=self,
            path=path,
        )

    def inputs_at(self, sizes: Sizes) -> Inputs:
        """Apply one `--at`: inputs for another call of the same module."""
        for key in sizes:
            axis = self.axes.get(self._resolve(key)) if isinstance(key, Place) else Axis(key)
            if axis is not None and axis.name in self.dynamic:
                continue
            if self.dynamic:
                raise UsageError(f"{key} is not dynamic; the dynamic axes are {self._describe(self.dynamic)}")
            if isinstance(self.module, ExportedProgram):
                raise UsageError(f"{key} is not dynamic: the program was exported with fixed sizes")
            raise UsageError(f"{key} is not dynamic: add --dynamic {key}{'=NAME' if isinstance(key, Place) else ''}")
        return self._resized(sizes)

    def _resized(self, sizes: Sizes) -> Inputs:
        named, unnamed = self.sizes(), {}
        for key, size in sizes.items():
            if not isinstance(key, Place):
                if key not in named:
                    known = f"the names are {self._describe(named)}" if named else "give it as INPUT:AXIS=SIZE"
                    raise UsageError(f"no axis is called {key}; {known}")
                named[key] = size
            elif (axis := self.axes.get(self._resolve(key))) is None:
                unnamed[self._resolve(key)] = size
            else:
                named[axis.name], rest = divmod(size - axis.offset, axis.scale)
                if rest or size < axis.offset:
                    raise UsageError(f"{key} has size {axis.scale}*n + {axis.offset}, which cannot be {size}")
        if self.make_inputs and not unnamed:
            return self.make_inputs(named)
        leaves = self.leaves()
        targets = {place: axis.scale * named[axis.name] + axis.offset for place, axis in self.axes.items()}
        for place, size in (targets | unnamed).items():
            leaves[place.input] = _resample(leaves[place.input], place, size)
        return pytree.tree_unflatten(leaves.values(), pytree.tree_structure((self.args, self.kwargs)))

    def _name_axes(self, names: list[str]) -> dict[Place, Axis]:
        """Find the axes that bare names mean: the source's own, or else the leading axes in order."""
        axes = dict(self.axes)
        if axes:
            known = self.sizes()
            if unknown := [name for name in names if name not in known]:
                raise UsageError(f"no axis is called {unknown[0]}; the names are {self._describe(known)}")
            return axes
        for index, name in enumerate(names):
            sizes = {key: tensor.shape[index] for key, tensor in self.tensors().items() if tensor.ndim > index}
            if not sizes:
                raise UsageError(f"no input has an axis {index} to call {name}; the inputs are {self._list_inputs()}")
            first = next(iter(sizes.values()))
            axes |= {Place(key, index): Axis(name) for key, size in sizes.items() if size == first}
        return axes

    def _check_sizes_agree(self) -> None:
        tensors = self.tensors()
        seen: dict[str, tuple[Place, int]] = {}
        for place, axis in self.axes.items():
            size = (tensors[place.input].shape[place.axis] - axis.offset) // axis.scale
            other, expected = seen.setdefault(axis.name, (place, size))
            if size != expected:
                raise UsageError(f"{axis.name} names both {other}, of size {expected}, and {place}, of size {size}")

    def _resolve(self, place: Place) -> Place:
        tensor = self.tensors().get(place.input)
        if tensor is None:
            raise UsageError(f"no input is called {place.input}; the inputs are {self._list_inputs()}")
        if not -tensor.ndim <= place.axis < tensor.ndim:
            raise UsageError(f"{place.input} has no axis {place.axis}: its shape is {list(tensor.shape)}")
        return Place(place.input, place.axis % tensor.ndim)

    def _positional_names(self) -> list[str]:
        if isinstance(self.module, ExportedProgram):
            names = self.module.module_call_graph[0].signature.forward_arg_names or []
        else:
            names = []
            for parameter in signature_of(self.module).parameters.values():
                if parameter.kind is parameter.VAR_POSITIONAL:
                    names += [f"{parameter.name}_{index}" for index in range(len(self.args) - len(names))]
                else:
                    names.append(parameter.name)
        return names + [f"arg{index}" for index in range(len(names), len(self.args))]

    def _list_inputs(self) -> str:
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in self.tensors().items())

    def _describe(self, names: Iterable[str]) -> str:
        def places(name: str) -> str:
            return " ".join(str(place) for place, axis in self.axes.items() if axis.name == name)

        return ", ".join(f"{name} ({places(name)})" for name in sorted(names))


@dataclass(frozen=True, kw_only=True)
class Layer(Model):
    """A submodule. Sizes still go by the axes of the whole model's inputs."""

    whole: Model
    path: str

    def dynamic_sizes(self) -> dict[str, int]:
        return self.whole.dynamic_sizes()

    def inputs_at(self, sizes: Sizes) -> Inputs:
        if isinstance(self.whole.module, ExportedProgram):
            raise UsageError("a submodule of an exported program has the sizes of the example, so leave out --at")
        return _inputs_of(self.path, self.whole, self.whole.inputs_at(sizes))


def _inputs_of(path: str, whole: Model, call: Inputs) -> Inputs:
    return submodules.first_visit(whole.module, call, path).call


def signature_of(module: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(getattr(module, "forward", module))


def default_name(place: Place) -> str:
    """What a program's signature calls a dynamic axis that the user has not named."""
    return re.sub(r"\W", "_", f"{place.input}_dim{place.axis}")


def _resample(tensor: torch.Tensor, place: Place, size: int) -> torch.Tensor:
    """Cut an axis short, or extend it with slices of the example, so that ids and masks stay valid."""
    old = tensor.shape[place.axis]
    if old == 0 and size:
        raise UsageError(f"the example's {place} is empty, so there is nothing to make a larger one from")
    extra = torch.randint(max(old, 1), (max(size - old, 0),), generator=torch.Generator().manual_seed(size))
    chosen = torch.cat([torch.arange(min(old, size)), extra])
    return tensor.detach().index_select(place.axis, chosen.to(tensor.device))
