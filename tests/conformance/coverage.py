"""docs/coverage.md, written from a results file."""

import textwrap
from collections import Counter, defaultdict
from importlib.metadata import version

from .modes import MODES
from .outcomes import RESIZED, Status, known_failures, passing_share

_PAGE = """\
# Operator coverage

<!-- Down to Models, `python -m tests.conformance --accept` writes this from tests/conformance/coverage.py. -->

fxhlo is measured against PyTorch's own operator database (`op_db`). For each entry, the first, the middle and the last
of its first 60 samples are exported, imported, run on XLA's CPU back end and compared with eager. The entry passes if
all three do. These figures are for torch {torch} and jax {jax}, from `python -m tests.conformance --mode all`.

| mode | what is tried | entries | pass | share | required | refused | error | wrong |
|---|---|--:|--:|--:|--:|--:|--:|--:|
{shares}

*Refused* is an `UnsupportedError` at import or an `InputError` at the call, *error* is any other exception, and *wrong*
is a result that differs from eager's. `fxhlo ops` lists every op that has a lowering, and `fxhlo ops MODEL` tries those
of one model. Every overload that is tagged core ATen has one, as has each `prims` op that `torch.export` can capture.

In the dynamic mode, {resized} of the entries that pass also ran at a second size. For the others, export fixed every
axis or the op takes no other size that was tried.

## Known failures

{failures}

## What counts as equal

Structure, shapes and dtypes must be the same, and so must whatever the call writes to its inputs. Values must agree at
`torch.testing.assert_close`'s default tolerances, with NaN equal to NaN. Two correct sums in different orders can
differ by more than that, so a value that misses is measured against the same call in float64: it must be within the
tolerances of that result, or at most four times as far from it as eager is. A result that is not unique, such as
singular vectors or the index of a tie, is compared by what defines it.

## What is not counted

A sample is left out if its result is not fixed, if eager cannot run it on the CPU, if `torch.export` cannot capture it,
or if the exported graph, run by torch itself, already differs from eager. Another sample then takes its place only if
none of the three is left. In float32, these entries have no sample left:

| why | entries |
|---|---|
{left_out}

## Where results may differ from eager's

- XLA on the CPU flushes most [subnormal numbers](api.md#numbers) to zero.
- `matrix_exp` in float16 and bfloat16 is finite where eager on the CPU gives NaN. It is compared with float64.
- `gelu` of infinity is infinity, where eager's oneDNN kernel gives NaN.
- An infinite weight in a convolution gives NaN where it meets padding, or the gaps of a transposed convolution.
- Where `torch.export` records another dtype than eager gives, the module follows the graph. One case is the statistics
  that `native_layer_norm` returns for a bfloat16 input with float32 weights.
- Random ops follow eager's distributions, but not its stream of numbers.
"""


def page(results):
    missing = [(mode, name) for mode in MODES for name in MODES[mode].names() if (mode, name) not in results]
    if missing:
        modes = ",".join(dict.fromkeys(mode for mode, _ in missing))
        raise SystemExit(f"{len(missing)} entries have no result yet: add --failed --mode {modes}")
    return _PAGE.format(
        torch=version("torch").partition("+")[0],
        jax=version("jax"),
        shares="\n".join(_share_row(mode, results) for mode in MODES),
        resized=sum(results["dynamic", name].detail == RESIZED for name in MODES["dynamic"].names()),
        failures=known_failures_section(),
        left_out="\n".join(_left_out_rows(results)),
    )


def _row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def _names(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def _share_row(name, results):
    mode = MODES[name]
    outcomes = [results[name, entry] for entry in mode.names()]
    counts = Counter(outcome.status for outcome in outcomes)
    failures = [counts[status] for status in (Status.REFUSED, Status.ERROR, Status.WRONG)]
    share, required = f"{passing_share(outcomes):.1f}%", f"{mode.required}%" if mode.required else ""
    return _row(
        name, mode.summary, counts[Status.PASS] + sum(failures), counts[Status.PASS], share, required, *failures
    )


def known_failures_section():
    groups = defaultdict(lambda: defaultdict(list))
    for (mode, name), reason in known_failures().items():
        groups[reason][name].append(mode)
    items = []
    for reason, entries in groups.items():
        by_modes = defaultdict(list)
        for name, modes in entries.items():
            by_modes[", ".join(mode for mode in MODES if mode in modes)].append(name)
        places = "; ".join(f"{_names(names)} ({modes})" for modes, names in by_modes.items())
        items.append(textwrap.fill(f"- {reason} {places}.", 120, subsequent_indent="  ", break_on_hyphens=False))
    return "\n".join(items)


def _left_out_rows(results):
    groups = defaultdict(list)
    for name in MODES["float32"].names():
        outcome = results["float32", name]
        if outcome.status == Status.NOT_CAPTURED:
            groups["`torch.export` cannot capture it"].append(name)
        elif outcome.status == Status.LEFT_OUT:
            is_error = ":" in outcome.detail
            groups["eager cannot run it on the CPU" if is_error else outcome.detail].append(name)
    return [_row(why, _names(names)) for why, names in sorted(groups.items())]
