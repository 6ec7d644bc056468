"""The tables of docs/coverage.md that come from this sweep."""

import re
import textwrap
from collections import Counter, defaultdict

from conformance.outcomes import Status

from .trial import DYNAMIC, EAGER, RETRACED, STATIC

_BLOCK = re.compile(r"(<!-- From here, `python -m tests.model_types --accept`.*?\n).*?(<!-- To here -->)", re.DOTALL)
_TIMED_OUT = "timed out"
# Why a type has no model to check. The first that is found in its error counts.
_REASONS = {
    r"requires the (\w+) library": "needs `{}`, which is not installed",
    r'missing the required "forward"|module transformers has no attribute': "has no class with a `forward`",
    r"required positional argument|cannot be None": "needs an input that `hf:` cannot make",
    r"": "was not shrunk to a model that `hf:` finds inputs for",
}


def with_results(page, types, results):
    return _BLOCK.sub(lambda found: f"{found[1]}\n{_tables(types, results)}\n\n{found[2]}", page)


def _tables(types, results):
    runs = [name for name in types if (EAGER, name) in results and results[EAGER, name].status == Status.PASS]
    lines = [f"Of {len(types)} types, {len(runs)} are shrunk, get their inputs from `hf:` and run in eager.", ""]
    lines += ["| mode | checked | pass | share | of those, traced again | refused | stopped | wrong | not checked |"]
    lines += ["|---|--:|--:|--:|--:|--:|--:|--:|--:|"]
    failures, left_out = defaultdict(list), defaultdict(list)
    for mode in (STATIC, DYNAMIC):
        found = {name: results[mode, name] for name in runs if (mode, name) in results}
        found = {name: outcome for name, outcome in found.items() if outcome.status != Status.LEFT_OUT}
        counts = Counter(outcome.status for outcome in found.values())
        cells = [len(found), counts[Status.PASS], f"{counts[Status.PASS] / max(len(found), 1):.1%}"]
        cells += [sum(outcome.detail == RETRACED for outcome in found.values())]
        cells += [counts[Status.REFUSED], counts[Status.ERROR], counts[Status.WRONG], len(runs) - len(found)]
        lines.append(f"| {mode} | {' | '.join(map(str, cells))} |")
        for name, outcome in found.items():
            if outcome.failed:
                failures[f"{mode}, {_TIMED_OUT if outcome.detail == _TIMED_OUT else outcome.status.lower()}"].append(
                    name
                )
    for name in types:
        if name not in runs:
            detail = results[EAGER, name].detail
            match, reason = next((m, text) for key, text in _REASONS.items() if (m := re.search(key, detail)))
            left_out[reason.format(*match.groups())].append(name)
    lines += ["", "These fail:", "", *_items(failures)] if failures else []
    return "\n".join([*lines, "", "These have no model to check, since each:", "", *_items(left_out)])


def _items(groups):
    items = (f"- {why}: {', '.join(f'`{name}`' for name in sorted(names))}" for why, names in sorted(groups.items()))
    return [textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) for item in items]
