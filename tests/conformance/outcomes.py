"""What can become of one entry in one mode, and the files that record it."""

import fcntl
import functools
import json
import tomllib
from collections import defaultdict
from dataclasses import asdict, dataclass
from enum import StrEnum
from pathlib import Path


class Status(StrEnum):
    """Worst first: an entry takes the first status that any of its samples has."""

    WRONG = "WRONG"
    ERROR = "error"
    REFUSED = "refused"
    PASS = "pass"
    NOT_CAPTURED = "not capturable"
    LEFT_OUT = "left out"


FAILURES = (Status.WRONG, Status.ERROR, Status.REFUSED)
EXCUSES = (Status.NOT_CAPTURED, Status.LEFT_OUT)
EXCUSED = Path(__file__).with_name("excused.toml")
RESIZED = "ran at a second size"  # the detail of a pass
XLA = "cpu"
BACKENDS = (XLA, "interpreter", "iree")


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""
    seconds: float = 0.0

    @property
    def failed(self):
        return self.status in FAILURES


class Verdict(Exception):
    """Ends the trial of a sample early."""

    def __init__(self, status, detail):
        super().__init__(detail)
        self.outcome = Outcome(status, detail)


def describe(error):
    text = " ".join(str(error).split()).partition("to StableHLO: ")[2] or " ".join(str(error).split())
    text = text.partition(" in the top-level module")[0]
    return f"{type(error).__name__}: {text[:300]}"


def read_results(path):
    """The outcome of each (mode, entry) in a results file."""
    modes = json.loads(path.read_text() or "{}") if path.exists() else {}
    return {
        (mode, name): Outcome(Status(row["status"]), row["detail"], row["seconds"])
        for mode, rows in modes.items()
        for name, row in rows.items()
    }


def merge_results(path, results):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        modes = {}
        for (mode, name), outcome in (read_results(path) | results).items():
            modes.setdefault(mode, {})[name] = asdict(outcome)
        path.write_text(json.dumps(modes, indent=1, sort_keys=True))


def known_failures(backend=XLA):
    """The reason for each (mode, entry) that is known to be refused on this back end."""
    groups = tomllib.loads(Path(__file__).with_name("known_failures.toml").read_text()).get("failure", [])
    groups = [group for group in groups if backend in group.get("backends", BACKENDS)]
    return {(mode, name): group["reason"] for group in groups for mode in group["modes"] for name in group["entries"]}


def excused():
    """The status of each (mode, entry) that does not count."""
    tables = tomllib.loads(EXCUSED.read_text())
    return {(mode, name): status for status in EXCUSES for name, modes in tables[status].items() for mode in modes}


def write_excused(results):
    lines = ["# The entries that do not count, and in which modes. `python -m tests.conformance --accept` writes this."]
    for status in EXCUSES:
        modes = defaultdict(list)
        for mode, name in sorted(task for task, outcome in results.items() if outcome.status == status):
            modes[name].append(mode)
        lines += ["", f'["{status}"]', *(f'"{name}" = {json.dumps(modes[name])}' for name in sorted(modes))]
    EXCUSED.write_text("\n".join(lines) + "\n")


@functools.cache
def expectations(backend=XLA):
    """The statuses that each (mode, entry) may have. A wrong value is never among them."""
    refusals = dict.fromkeys(known_failures(backend), (Status.REFUSED, Status.ERROR))
    return defaultdict(lambda: (Status.PASS,), {task: (status,) for task, status in excused().items()} | refusals)


def passing_share(outcomes):
    """The percentage that pass, of the entries that count."""
    counted = [outcome for outcome in outcomes if outcome.failed or outcome.status == Status.PASS]
    return 100 * sum(not outcome.failed for outcome in counted) / len(counted)
