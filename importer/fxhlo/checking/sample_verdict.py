"""`check`'s verdict on a saved sample: what it needs is worked out while the graph is still at hand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from fxhlo import backends, graphs, modules
from fxhlo.archive import samples
from fxhlo.archive.evidence import Claim, Evidence, Witness
from fxhlo.archive.samples import Sample
from fxhlo.backends import BackendFailure
from fxhlo.checking import alternatives, eager, kinds, rounding
from fxhlo.checking.compare import compare, is_inexact, type_text, wide_dtype
from fxhlo.checking.findings import OutputResult
from fxhlo.checking.probes import Bench, Probe, called
from fxhlo.checking.rounding import MANY, SEVERAL, Allowance
from fxhlo.checking.search import Search, distinct
from fxhlo.checking.trial import SLIGHT, Key, Subject, Trial
from fxhlo.lower import RANDOM_STATE
from fxhlo.pjrt import HOST, Device
from fxhlo.program import Program
from fxhlo.signature import WEIGHT_ROLES
from fxhlo.transforms import editing
from fxhlo_maps import hlo
from fxhlo_maps.errors import Error

_WITNESS_BYTES = 2**26  # of the tensors that go with one
# The most that a sample without evidence is allowed, and the same where the module has half precision.
_FLAT, _FLAT_IN_HALF = 1e-3, 0.25


def results_of(program: Program, inputs: Mapping[str, torch.Tensor]) -> dict[Key, torch.Tensor]:
    """Outputs, new state and written inputs, for one call on copies of these inputs."""
    arguments = samples.arguments(program, inputs)
    results = {(name, "output"): x for name, x in samples.named_outputs(program, program(**arguments)).items()}
    given, state = samples.named_inputs(program, (), arguments), program.signature.state
    for slot in program.signature.results:
        if slot.replaces in state and slot.replaces != RANDOM_STATE:
            results[slot.name, "state"] = program.weights[slot.name].to(slot.model_dtype)
        elif slot.replaces and slot.replaces not in state:
            results[slot.name, "input"] = given[slot.name]
    return results


def gather(program: Program, sample: Sample, is_eagers: bool) -> Evidence | None:
    """None for a program that was loaded, or whose graph does not run in eager."""
    if program._lowered.traced is None:
        return None
    captured, options = program._lowered.traced
    subject = Subject(captured, replace(options, device=Device("cpu"), cache=None), program._lowered.template)
    inputs, _, _ = program._runtime.bind((), samples.arguments(program, sample.inputs))

    def given(source: Any) -> Any:
        if source.role == "input":
            return inputs[source.name]
        return program.weights[source.name].to(source.example.dtype)

    with torch.no_grad(), eager.keeping_generators():
        try:
            trial = Trial(subject, given, {}, draws=RANDOM_STATE in program.signature.state)
            eagers = dict(zip(subject.outputs, trial.reference.outputs))
            xlas = results_of(program._derived(program._lowered, Device("cpu")), sample.inputs)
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
        return Evidence(claims, [] if is_enough else list(_witnesses(trial, program)))


def _witnesses(trial: Trial, program: Program) -> Iterator[Witness]:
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
            yield _witness(bench, probe, program)


def _witness(bench: Bench, probe: Probe, whole: Program) -> Witness:
    results, given = bench.results(bench.ends(probe)), bench.given(probe)
    program, arguments = bench.program(probe, results, given, weights="arguments")
    runtime = program._runtime
    arrays, sizes, _ = runtime.device_arguments(*runtime.bind(arguments, {}))
    module = modules.portable(runtime.static_module(runtime.lowered.module, sizes))
    saved = {name: tensor.dtype for name, tensor in whole._lowered.weights.items()}
    inputs = [
        slot.name
        if slot.role in WEIGHT_ROLES and saved.get(slot.name) == slot.dtype
        else runtime.device.get(x, HOST).clone()
        for slot, x in zip(program.signature.arguments, arrays)
    ]
    claims, together = [], None if probe.apart else bench.reference.expect(results, given)
    for index, (result, slot) in enumerate(zip(results, program.signature.results)):
        site, step = graphs.site_of(kinds.maker(result)), bench.outline[kinds.maker(result)]
        expectation = together or bench.reference.expect([result], {node: given[node] for node in step.inputs})
        at = index if together else 0
        allowance = expectation.loose(at, MANY if together else SEVERAL)
        expected = expectation.values[at].to(slot.dtype)
        allowance = allowance if is_inexact(slot.dtype) else Allowance(0, 0)
        claims.append(Claim(f"{site.op} at {site.source or site.node}", "node", expected, allowance))
    return Witness(module, inputs, claims)


def judge(
    program: Program, sample: Sample, tolerance: float | None = None
) -> tuple[dict[Key, torch.Tensor], list[OutputResult]]:
    """Run the sample. Gives the results, and a row for each, and for each node that a witness shows to be wrong."""
    evidence = sample.evidence or _estimated(program, sample)
    weights = {
        name: program.weights[name] for each in evidence.witnesses for name in each.arguments if isinstance(name, str)
    }
    results = results_of(program, sample.inputs)
    rows = [_row(claim, results.get((claim.name, claim.role)), tolerance) for claim in evidence.claims]
    for module, arguments, claims in evidence.witnesses if tolerance is None else ():
        given = [weights[each] if isinstance(each, str) else each for each in arguments]
        nodes = map(_row, claims, _run(program._runtime.device, modules.from_portable(module), given))
        rows += [row for row in nodes if not row.ok]
    return results, rows


def _run(device: Device, module: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """One result at a time, if the back end does not take them all."""
    count = len(modules.result_types(module))
    try:
        return called(backends.call, device, modules.clone(module), tensors)
    except BackendFailure as failure:
        if count == 1 or failure.kind != "refused":
            raise
    parts = [modules.clone(module) for _ in range(count)]
    for index, part in enumerate(parts):
        modules.keep_result(part, index)
    return [result for part in parts for result in _run(device, part, tensors)]


def _row(claim: Claim, actual: Any, tolerance: float | None = None) -> OutputResult:
    allowance = Allowance(*claim.allowance)
    if tolerance is not None:
        allowance = Allowance(*[tolerance * is_inexact(claim.expected.dtype)] * 2)
    differences = [compare(actual, each) for each in (claim.expected, claim.alternative) if each is not None]
    difference = min(differences, key=lambda each: each.error)
    return OutputResult(claim.name, claim.role, 0, type_text(claim.expected), difference, allowance.of(difference))


def _estimated(program: Program, sample: Sample) -> Evidence:
    """For a sample that has only its outputs. XLA's run of the module in float64 stands in for eager's."""
    on_xla = program._derived(program._lowered, Device("cpu"))
    dtypes = {slot.dtype for slot in (*program.signature.arguments, *program.signature.results)}
    flat = _FLAT_IN_HALF if any(each.is_floating_point and each.itemsize < 4 for each in dtypes) else _FLAT
    expected = {(name, "output"): x for name, x in sample.outputs.items()}
    try:
        exact = _in_float64(on_xla, sample.inputs)
        xlas = results_of(on_xla, sample.inputs)
    except (RuntimeError, ValueError, Error, modules.MLIRError):  # it reads the bits of floats, or calls out
        return Evidence([Claim(*key, x, (flat * is_inexact(x.dtype),) * 2) for key, x in expected.items()], [])
    claims = []
    for key, x in (xlas | expected).items():
        noises = [rounding.noise(exact[key[0]], each, x) for each in (x, xlas[key])] if is_inexact(x.dtype) else []
        worst, mean = rounding.allowance(rounding.tolerance(x.dtype, MANY), *noises)
        claims.append(Claim(*key, x, (min(worst, flat), min(mean, flat))))
    return Evidence(claims, [])


def _in_float64(program: Program, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    runtime = program._runtime
    arrays, sizes, _ = runtime.device_arguments(*runtime.bind((), samples.arguments(program, inputs)))
    module = runtime.static_module(runtime.lowered.module, sizes)
    wider = {dtype: wide_dtype(dtype) for dtype in hlo.DTYPES if dtype != wide_dtype(dtype)}
    editing.change_dtypes(module, wider)
    tensors = [runtime.device.get(array, HOST) for array in arrays]
    results = backends.call(runtime.device, module, [x.to(wide_dtype(x.dtype)) for x in tensors])
    return {slot.name: x for slot, x in zip(program.signature.results, results)}
