"""`check`'s verdict on a saved sample: what it needs is worked out while the graph is still at hand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fxhlo.archive import samples
from fxhlo.archive.evidence import Claim, Evidence, Witness
from fxhlo.archive.samples import Sample
from fxhlo.backends.pjrt import Pjrt
from fxhlo.backends.protocol import Backend, BackendFailure
from fxhlo.capture import graphs
from fxhlo.checking import alternatives, eager, kinds, rounding
from fxhlo.checking.compare import compare, is_inexact, type_text, wide_dtype
from fxhlo.checking.findings import OutputResult
from fxhlo.checking.probes import Bench, Probe, called
from fxhlo.checking.rounding import MANY, SEVERAL, Allowance
from fxhlo.checking.search import Search, distinct
from fxhlo.checking.trial import SLIGHT, Key, Subject, Trial, result_positions
from fxhlo.runtime import Runtime
from fxhlo.signature.signature import RANDOM_STATE
from fxhlo.transforms import editing, modules, serializing
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

_WITNESS_BYTES = 2**26  # of the tensors that go with one
# The most that a sample without evidence is allowed, and the same where the module has half precision.
_FLAT, _FLAT_IN_HALF = 1e-3, 0.25


def results_of(runtime: Runtime, inputs: Mapping[str, torch.Tensor]) -> dict[Key, torch.Tensor]:
    """Outputs, new state and written inputs, for one call on copies of these inputs."""
    signature, store = runtime.signature, runtime.store
    outputs = runtime.call((), arguments := samples.arguments(signature, inputs))
    given, state = samples.named_inputs(runtime, (), arguments), [name for name in store.state if name != RANDOM_STATE]
    return (
        {(name, "output"): x for name, x in samples.named_outputs(signature, outputs).items()}
        | {(name, "state"): store.current(name).to(store.slots[name].model_dtype) for name in state}
        | {(name, "input"): given[name] for name in signature.written}
    )


def sample_of(runtime: Runtime, args: Any, kwargs: Any, expected: Any, precision: str | None = None) -> Sample:
    """The state does not advance. Without `expected` outputs, the program's own are kept."""
    if isinstance(expected, Sample):  # of an earlier save
        return expected
    sample = samples.make(runtime.derived(), args, kwargs, expected)
    return sample._replace(evidence=_gather(runtime, sample, expected is not None, precision))


def _gather(runtime: Runtime, sample: Sample, is_eagers: bool, precision: str | None) -> Evidence | None:
    """None for a program that was loaded, or whose graph does not run in eager."""
    if runtime.lowered.traced is None:
        return None
    xla = Pjrt("cpu")
    options = replace(runtime.lowered.traced[1], backend=xla, device=None, cache=None)
    subject = Subject(runtime.lowered, options, precision)
    inputs = runtime.bind((), samples.arguments(runtime.signature, sample.inputs)).inputs

    def given(source: Any) -> Any:
        if source.is_input:
            return inputs[source.name]
        return runtime.store.current(source.name).to(source.example.dtype)

    with torch.no_grad(), eager.keeping_generators():
        try:
            trial = Trial(subject, given, {}, draws=runtime.signature.draws)
            eagers = dict(zip(subject.outputs, trial.reference.outputs))
            xlas = results_of(runtime.derived(backend=xla), sample.inputs)
        except (RuntimeError, Error):
            return None
        eagers |= {(name, "output"): x for name, x in sample.outputs.items() if is_eagers}
        eagers |= {key: xlas[key] for key in trial.random & xlas.keys()}  # which every right back end draws too
        trial.expected = {key: torch.as_tensor(eagers[key], dtype=x.dtype).to(x.device) for key, x in xlas.items()}
        allowances = {key: trial.expectation.loose(trial.positions[key], MANY) for key in xlas}
        if not all(allowances[key].covers(compare(xlas[key], trial.expected[key])) for key in xlas):
            trial.judge(xlas)
        claims = [Claim(*key, trial.expected[key], allowances[key], trial.guided.get(key)) for key in xlas]
        is_enough = not (trial.random or trial.hides_nodes) and all(
            each.worst <= SLIGHT for each in allowances.values()
        )
        return Evidence(claims, [] if is_enough else list(_witnesses(trial, runtime)))


def _witnesses(trial: Trial, runtime: Runtime) -> Iterator[Witness]:
    """One node of each form, and if the outputs hide nodes, all those between steps as they are connected."""
    bench, search = trial.bench, Search(trial.bench)

    def size(node: Node) -> int:
        step = bench.outline[node]
        return step.nbytes + sum(
            getattr(x, "nbytes", 0) for each, x in step.inputs.items() if each not in bench.weights
        )

    def is_free(node: Node) -> bool:
        step = bench.outline[node]
        return bench.is_loose_end(node) or any(alternatives.has_alternatives(step, each) for each in step.tensors)

    chosen, room = [], _WITNESS_BYTES
    for node in sorted(distinct(node for node in bench.outline if not is_free(node)), key=size):
        room -= size(node)
        chosen += [node] * (room >= 0)
    probes = [Probe(tuple(sorted(chosen)), apart=True)]
    probes += [Probe(tuple(node for node in bench.outline if not search.is_cut(node)))] * trial.hides_nodes
    for probe in probes:
        if probe.nodes and sum(map(size, bench.ends(probe))) <= _WITNESS_BYTES:
            yield _witness(bench, probe, runtime)


def _witness(bench: Bench, probe: Probe, whole: Runtime) -> Witness:
    results, given = bench.results(bench.ends(probe)), bench.given(probe)
    program, arguments = bench.program(probe, results, given, weights="arguments")
    module, tensors = program.static_call(arguments, {})
    saved = {name: tensor.dtype for name, tensor in whole.store.initial.items()}
    inputs = [
        slot.name if slot.is_weight and saved.get(slot.name) == slot.dtype else x
        for slot, x in zip(program.signature.arguments, tensors)
    ]
    claims, together = [], None if probe.apart else bench.reference.expect(results, given)
    for index, (result, slot) in enumerate(zip(results, program.signature.results)):
        site, step = graphs.site_of(kinds.maker(result)), bench.outline[kinds.maker(result)]
        expectation = together or bench.reference.expect([result], {node: given[node] for node in step.inputs})
        at = index if together else 0
        allowance = expectation.loose(at, MANY if together else SEVERAL)
        expected = expectation.values[at].to(slot.dtype)
        allowance = allowance if is_inexact(slot.dtype) else Allowance(0, 0)
        claims.append(Claim(f"{site.op} at {site.brief_source or site.node}", "node", expected, allowance))
    return Witness(serializing.portable(module), inputs, claims)


def judge(
    runtime: Runtime, sample: Sample, tolerance: float | None = None
) -> tuple[dict[Key, torch.Tensor], list[OutputResult]]:
    """Run the sample. Gives the results, and a row for each, and for each node that a witness shows to be wrong."""
    evidence = sample.evidence or _estimated(runtime, sample)
    weights = {
        name: runtime.store.current(name)
        for each in evidence.witnesses
        for name in each.arguments
        if isinstance(name, str)
    }
    before = {(name, "state"): runtime.store.current(name) for name in runtime.store.state}
    before |= {(name, "input"): sample.inputs[name] for name in runtime.signature.written}
    results, rows = results_of(runtime, sample.inputs), []
    for claim in evidence.claims:
        actual, old = results.get(key := (claim.name, claim.role)), before.get(key)
        is_dropped = tolerance is None and old is not None and rounding.is_dropped(old, actual, claim.expected)
        rows.append(_row(claim, actual, 0 if is_dropped else tolerance))
    for module, arguments, claims in evidence.witnesses if tolerance is None else ():
        given = [weights[each] if isinstance(each, str) else each for each in arguments]
        nodes = map(_row, claims, _run(runtime.backend, serializing.from_portable(module), given))
        rows += [row for row in nodes if not row.ok]
    return results, rows


def _run(backend: Backend, module: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One result at a time, if the back end does not take them all."""
    count = len(modules.result_types(module))
    try:
        return called(backend.call, modules.clone(module), tensors)
    except BackendFailure as failure:
        if count == 1 or failure.kind != "refused":
            raise
    parts = [modules.clone(module) for _ in range(count)]
    for index, part in enumerate(parts):
        modules.keep_result(part, index)
    return [result for part in parts for result in _run(backend, part, tensors)]


def _row(claim: Claim, actual: Any, tolerance: float | None = None) -> OutputResult:
    allowance = Allowance(*claim.allowance)
    if tolerance is not None:
        allowance = Allowance(*[tolerance * is_inexact(claim.expected.dtype)] * 2)
    differences = [compare(actual, each) for each in (claim.expected, claim.alternative) if each is not None]
    difference = min(differences, key=lambda each: each.error)
    return OutputResult(claim.name, claim.role, 0, type_text(claim.expected), difference, allowance.of(difference))


def _estimated(runtime: Runtime, sample: Sample) -> Evidence:
    """For a sample that has only its outputs. XLA's run of the module in float64 stands in for eager's."""
    on_xla = runtime.derived(backend=Pjrt("cpu"))
    dtypes = {slot.dtype for slot in (*runtime.signature.arguments, *runtime.signature.results)}
    flat = _FLAT_IN_HALF if any(each.is_floating_point and each.itemsize < 4 for each in dtypes) else _FLAT
    expected = {(name, "output"): x for name, x in sample.outputs.items()}
    try:
        exact = _in_float64(on_xla, sample.inputs)
        xlas = results_of(on_xla, sample.inputs)
    except (RuntimeError, ValueError, Error, modules.MLIRError):  # it reads the bits of floats, or calls out
        return Evidence([Claim(*key, x, (flat * is_inexact(x.dtype),) * 2) for key, x in expected.items()], [])
    claims = []
    for key, x in (xlas | expected).items():
        noises = [rounding.noise(exact[key], each, x) for each in (x, xlas[key])] if is_inexact(x.dtype) else []
        worst, mean = rounding.allowance(rounding.tolerance(x.dtype, MANY), *noises)
        claims.append(Claim(*key, x, (min(worst, flat), min(mean, flat))))
    return Evidence(claims, [])


def _in_float64(runtime: Runtime, inputs: Mapping[str, torch.Tensor]) -> dict[Key, torch.Tensor]:
    module, tensors = runtime.static_call((), samples.arguments(runtime.signature, inputs))
    editing.change_dtypes(module, {dtype: wide_dtype(dtype) for dtype in hlo.DTYPES if dtype != wide_dtype(dtype)})
    results = runtime.backend.call(module, [x.to(wide_dtype(x.dtype)) for x in tensors])
    return {key: results[index] for key, index in result_positions(runtime.signature).items()}
