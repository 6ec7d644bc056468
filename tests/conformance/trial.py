"""One entry in one mode: export its samples, import them, run them on a back end and compare with eager."""

import contextlib
import io
import time
import traceback
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

import fxhlo
from fxhlo.adapters import operator_database as database
from support import with_hostile_padding

from . import compare
from .modes import MODES, export_dynamic
from .outcomes import RESIZED, XLA, Outcome, Status, Verdict, describe
from .resize import other_sizes
from .unique_forms import UNIQUE_FORMS

# Their few samples that draw no random numbers are empty, and would pass without showing anything.
RANDOM = {"bernoulli", "rand_like", "randint", "randint_like", "randn_like"}
# In half precision, eager on the CPU gives NaN for any such matrix. The same call in float64 stands in for it.
BROKEN_IN_HALF = {"matrix_exp"}


class Run(NamedTuple):
    result: Any
    inputs: tuple  # as the call left them


def try_entry(mode_name, name, samples=3, verbose=False, together=False, backend=XLA):
    """The worst outcome among this many samples, spread evenly from the first to the last.

    `together` saves time by trying them in one module first, and one by one only if that does not pass.
    """
    start = time.process_time()
    mode = MODES[mode_name]
    entry = mode.database[name]
    cases = database.cases(entry, mode.dtype)
    chosen = database.spread(len(cases), samples)
    if together and len(chosen) > 1 and _pass_together(mode, entry, [cases[index] for index in chosen], backend):
        return Outcome(Status.PASS, seconds=round(time.process_time() - start, 2))
    outcomes = []
    for index in chosen + [i for i in range(len(cases)) if i not in chosen]:
        # The other samples only stand in when none of the chosen ones could be tried.
        if index not in chosen and any(outcome.failed or outcome.status == Status.PASS for outcome in outcomes):
            break
        try:
            outcomes.append(_try_sample(mode, entry, cases[index], backend))
        except Verdict as verdict:
            outcome = verdict.outcome
            if outcome.failed:
                outcome = replace(outcome, detail=f"#{index} {cases[index]}: {outcome.detail}")
            if verbose and outcome.status != Status.LEFT_OUT:
                print(name, outcome.status, outcome.detail, flush=True)
                if verdict.__cause__:
                    traceback.print_exception(verdict.__cause__, limit=-6)
            outcomes.append(outcome)
    outcomes.sort(key=lambda outcome: (list(Status).index(outcome.status), outcome.detail != RESIZED))
    worst = outcomes[0] if outcomes else Outcome(Status.LEFT_OUT, "no samples")
    return replace(worst, seconds=round(time.process_time() - start, 2))


def _import(exported, backend):
    return fxhlo.import_program(exported, backend=backend)


def _bounded(program, *cases):
    """Every axis has padding at every size that is tried. A size that the data does not bound gets a generous one."""
    sizes = [program._runtime.bind(case.fresh_tensors(), {}).sizes for case in cases]
    bounds = {symbol.name: max(each[symbol] for each in sizes) + 2 for symbol in sizes[0]}
    counts = {symbol.name: 2**12 for symbol in program.signature.measured.values()}
    return with_hostile_padding(program.bounded(**bounds, **counts))


def _pass_together(mode, entry, cases, backend):
    if mode.export is export_dynamic:  # each sample needs a second size of its own
        return False
    with contextlib.suppress(Exception), contextlib.redirect_stderr(io.StringIO()):
        calls, expected = zip(*(_with_eager_run(mode, entry, case) for case in cases))
        joined = _joined(calls)
        results, inputs = _run(_import(mode.export(joined), backend), joined)
        for call, result, written, eager in zip(
            calls, results, joined.with_tensors(inputs).args, expected, strict=True
        ):
            _check(entry, call, Run(result, written), eager)
        return True
    return False


def _joined(calls):
    """One call that makes all of these, each with tensors of its own."""

    def each(*groups):
        return [call(*tensors) for call, tensors in zip(calls, groups)]

    return database.Case(each, tuple(call.fresh_tensors() for call in calls), {})


def _with_eager_run(mode, entry, case):
    torch.manual_seed(0)
    _leave_out_incomparable(entry, case)
    if entry.name in RANDOM:
        raise Verdict(Status.LEFT_OUT, "random")
    with _on_error(Status.LEFT_OUT):
        case = mode.form(entry, case)
        return case, _run_eager(entry, case)


def _try_sample(mode, entry, case, backend):
    case, eager = _with_eager_run(mode, entry, case)
    with _on_error(Status.NOT_CAPTURED), contextlib.redirect_stderr(io.StringIO()):  # it prints partial graphs
        exported = mode.export(case)
    second = _second_size(entry, case, exported) if mode.export is export_dynamic else None
    try:
        with _on_error(Status.ERROR):
            program = _import(exported, backend)
            program = _bounded(program, case, *(second or ())[:1]) if mode.is_bounded else program
            _check(entry, case, _run(program, case), eager)
    except Verdict:
        # Export itself gets a few calls wrong, and then there is no right graph to import.
        with _on_error(Status.NOT_CAPTURED):
            if difference := _difference(entry, case, _run(exported.module(), case), eager):
                raise Verdict(Status.NOT_CAPTURED, f"the exported graph differs from eager: {difference}") from None
        raise
    if second:
        case, eager = second
        with _on_error(Status.ERROR, context=f"at the second size {case}: "):
            _check(entry, case, _run(program, case), eager)
        return Outcome(Status.PASS, RESIZED)
    return Outcome(Status.PASS)


@contextlib.contextmanager
def _on_error(status, context=""):
    try:
        yield
    except Verdict as verdict:
        raise Verdict(verdict.outcome.status, context + verdict.outcome.detail) from verdict.__cause__
    except (fxhlo.UnsupportedError, fxhlo.InputError) as error:
        raise Verdict(Status.REFUSED, context + describe(error)) from error
    except Exception as error:
        raise Verdict(status, context + describe(error)) from error


def _run(function, case):
    inputs = case.fresh_tensors()
    return Run(function(*inputs), inputs)


def _run_eager(entry, case):
    generator_state = torch.get_rng_state()
    run = _run(case, case)
    if entry.name in BROKEN_IN_HALF and case.tensors[0].itemsize == 2:
        run = run._replace(result=_run_in_float64(case).result.to(run.result.dtype))
    if not torch.equal(generator_state, torch.get_rng_state()):
        raise Verdict(Status.LEFT_OUT, "random")
    _leave_out_incomparable(entry, case, run.result)
    return run


def _leave_out_incomparable(entry, case, result=None):
    if reason := database.why_incomparable(entry, case, result):
        raise Verdict(Status.LEFT_OUT, reason)


def _second_size(entry, case, exported):
    module = exported.module()
    for other in other_sizes(case, exported):
        with contextlib.suppress(Exception):
            eager = _run_eager(entry, other)
            if not _difference(entry, other, _run(module, other), eager):
                return other, eager
    return None


def _check(entry, case, ours, eager):
    if difference := _difference(entry, case, ours, eager):
        raise Verdict(Status.WRONG, difference)


def _difference(entry, case, ours, eager):
    if difference := compare.type_difference(ours, eager):
        return difference
    if not compare.value_difference(ours, eager):
        return None
    exact = _run_in_float64(case)
    difference = compare.value_difference(ours, eager, exact, pointwise=database.is_pointwise(entry))
    if difference and entry.name in UNIQUE_FORMS and case.function.__name__ != "backward":
        forms = [run and _unique_form(entry, case, run.result) for run in (ours, eager, exact)]
        difference = compare.value_difference(*forms)
        return difference and f"in its unique form, {difference}"
    return difference


def _run_in_float64(case):
    """None where torch has no such kernel."""
    wide = case.with_tensors([compare.widen(x) for x in case.tensors]).map(torch.dtype, compare.wide_dtype)
    torch.set_default_dtype(torch.float64)
    try:
        return _run(wide, wide)
    except RuntimeError:
        return None
    finally:
        torch.set_default_dtype(torch.float32)


def _unique_form(entry, case, result):
    """Computed in float64 and rounded back, so that the tolerances stay those of the result."""
    dtypes = [x.dtype for x in compare.leaves(result) if x.is_floating_point() or x.is_complex()]
    real = dtypes[0].to_real() if dtypes else torch.float64
    wide = case.map(torch.Tensor, compare.widen)
    form = UNIQUE_FORMS[entry.name](pytree.tree_map(compare.widen, result), *wide.args, **wide.kwargs)
    return [
        x.to(real.to_complex() if x.is_complex() else real if x.is_floating_point() else x.dtype)
        for x in compare.leaves(form)
    ]
