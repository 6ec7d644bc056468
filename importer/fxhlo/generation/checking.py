"""Checks each entry point of a generator as any module is checked, on the tokens that eager chooses."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch

from fxhlo.checking.report import Report
from fxhlo.generation.exporting import methods_of
from fxhlo.generation.probe import Proven


def check(proven: Proven, check_module: Callable[..., Report]) -> Report:
    """`check_module` is `fxhlo.check`, with its options. Each call starts from the cache that eager has by then."""
    methods, reports = methods_of(proven), []
    with torch.no_grad():
        for name, group in itertools.groupby(proven.run.calls(proven.piece), key=lambda call: call[0]):
            method, bounds = methods[name]
            calls = [tuple(inputs.values()) for _, inputs in group]
            report = check_module(
                method.function,
                calls[0],
                dynamic_shapes=method.dynamic_shapes,
                more_inputs=[(call, {}) for call in calls[1:]],
                bounds=bounds or None,
            )
            reports.append((name, len(calls), report))
            for call in calls:
                method.function(*call)
    return _as_one(reports)


def _as_one(reports: list[tuple[str, int, Report]]) -> Report:
    """The nodes and faults are those of the first entry point that fails, or else of the last."""
    outputs, notes, shown, first = [], [], None, 0
    for name, count, report in reports:
        outputs += [replace(each, call=first + each.call) for each in report.outputs]
        calls = f"Call {first + 1} is" if count == 1 else f"Calls {first + 1} to {first + count} are"
        if shown is None or shown.ok:
            shown = replace(report, examined_call=first + report.examined_call)
            notes += [f"{calls} of {name}.", *report.notes]
        else:
            faults = "".join(f"\n  {fault.headline(report.backend)}" for fault in report.faults)
            notes.append(f"{calls} of {name}" + (f", in which:{faults}" if faults else "."))
        first += count
    assert shown is not None
    return replace(shown, outputs=tuple(outputs), notes=("\n".join(notes),))
