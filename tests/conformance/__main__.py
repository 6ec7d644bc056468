"""Try PyTorch's operator samples on fxhlo. The exit status is 1 if an entry's outcome is not the one on record."""

import argparse
import contextlib
import functools
import gc
import logging
import re
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import compiling_quickly

from . import coverage
from .modes import MODES
from .outcomes import BACKENDS, XLA, Status, expectations, merge_results, passing_share, read_results, write_excused
from .trial import try_entry
from .workers import run_all

ROOT = Path(__file__).parents[2]
SAVE_EVERY = 100  # so that `--failed` can take up a sweep that was cut off


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    add = parser.add_argument
    add("-k", default="", metavar="REGEX", help="only the entries in whose name this is found")
    add("--mode", default="float32", help=f"`all`, or some of {','.join(MODES)} (default: float32)")
    add("--backend", choices=BACKENDS, default=XLA, help="any but XLA's adds its name to that of the results file")
    add("--samples", type=int, default=3, help="how many of an entry's first 60 samples to try (default: 3)")
    add("--entries", type=int, metavar="N", help="only a seeded sample of this many entries of each mode")
    add("--results", type=Path, default=ROOT / "build/conformance.json", help="the file that outcomes are merged into")
    add("--failed", action="store_true", help="only the entries that failed, or are missing, in the results file")
    add("--jobs", type=int, default=1, help="how many processes to use")
    add("--thorough", action="store_true", help="give each sample a module of its own, and compile it as for a user")
    add("--accept", action="store_true", help="afterwards, write docs/coverage.md and excused.toml from the results")
    add("-v", "--verbose", action="store_true", help="show every failing sample, with its traceback")
    arguments = parser.parse_args()
    arguments.mode = list(MODES) if arguments.mode == "all" else arguments.mode.split(",")
    if unknown := set(arguments.mode) - set(MODES):
        parser.error(f"no such mode: {', '.join(sorted(unknown))}")
    if arguments.backend != XLA:
        if arguments.accept:
            parser.error("docs/coverage.md is about XLA, so --accept takes no other back end")
        arguments.results = arguments.results.with_stem(f"{arguments.results.stem}-{arguments.backend}")
    arguments.tasks = [
        (mode, name)
        for mode in arguments.mode
        for name in MODES[mode].names(arguments.entries)
        if re.search(arguments.k, name)
    ]
    if not arguments.tasks:
        parser.error(f"no entry matches {arguments.k}")
    return arguments


def sweep(tasks, arguments):
    """Run the tasks, print each failure and surprise, and return how many surprises there were."""
    expected = expectations(arguments.backend)
    trial = functools.partial(
        try_entry,
        samples=arguments.samples,
        verbose=arguments.verbose,
        together=not arguments.thorough,
        backend=arguments.backend,
    )
    results, unsaved, surprises = {}, {}, 0
    try:
        for task, outcome in run_all(trial, tasks, arguments.jobs, cpu_seconds=60 + 5 * arguments.samples):
            results[task] = unsaved[task] = outcome
            if len(unsaved) == SAVE_EVERY:
                merge_results(arguments.results, unsaved)
                unsaved.clear()
            if outcome.status not in expected[task]:
                surprises += 1
                print(*task, f"is {outcome.status}, not {expected[task][0]}:", outcome.detail, flush=True)
    finally:
        merge_results(arguments.results, unsaved)
    for mode in arguments.mode:
        outcomes = [outcome for (its_mode, _), outcome in results.items() if its_mode == mode]
        counts = Counter(outcome.status for outcome in outcomes)
        if counts:
            summary = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
            print(f"== {mode}: {summary} ({sum(outcome.seconds for outcome in outcomes):.0f} CPU s)")
        required = MODES[mode].required
        if required and len(outcomes) == len(MODES[mode].names()) and passing_share(outcomes) < required:
            surprises += 1
            print(f"== {mode}: {passing_share(outcomes):.1f}% pass, where {required}% must")
    return surprises


def main():
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)  # torch logs at length each sample that it cannot export
    torch.set_num_threads(1)
    gc.freeze()  # or every full collection walks all of torch
    tasks = arguments.tasks
    if arguments.failed:
        earlier = read_results(arguments.results)
        tasks = [task for task in tasks if task not in earlier or earlier[task].failed]
    start = time.monotonic()
    with contextlib.nullcontext() if arguments.thorough else compiling_quickly():
        surprises = sweep(tasks, arguments)
    print(f"== {len(tasks)} entries in {time.monotonic() - start:.0f} s, {surprises} unexpected")
    if arguments.accept:
        results = read_results(arguments.results)
        page = ROOT / "docs/coverage.md"
        page.write_text(coverage.page(results) + "".join(page.read_text().partition("\n## Models\n")[1:]))
        write_excused(results)
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
