"""Shrink each model type of `transformers`, save it, and run `fxhlo check` on it, static and dynamic."""

import argparse
import functools
import gc
import logging
import random
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))

from conformance.outcomes import Status, merge_results, read_results
from conformance.workers import run_all
from shrinking import model_types
from support import compiling_quickly

from . import page
from .trial import EAGER, MODES, try_type

ROOT = Path(__file__).parents[2]
TYPES_PER_PROCESS = 40  # after which a fresh one frees what torch and XLA have cached


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.model_types", description=__doc__)
    add = parser.add_argument
    add("-k", default="", metavar="REGEX", help="only the types in whose name this is found")
    add("--mode", default=",".join(MODES), help=f"some of {','.join(MODES)} (default: all, in this order)")
    add("--folder", type=Path, default=ROOT / "build/model_types", help="for the models, their logs and results.json")
    add("--missing", action="store_true", help="only what has no result yet, to take up a sweep that was cut off")
    add("--failed", action="store_true", help="only what has a result that is no pass; both flags may be given")
    add("--jobs", type=int, default=1, help="how many processes to use")
    add("--seconds", type=int, default=300, help="the CPU time after which a trial counts as hung (default: 300)")
    add("--accept", action="store_true", help="afterwards, write the results into docs/coverage.md")
    arguments = parser.parse_args()
    arguments.mode = arguments.mode.split(",")
    if unknown := set(arguments.mode) - set(MODES):
        parser.error(f"no such mode: {', '.join(sorted(unknown))}")
    arguments.types = [name for name in model_types() if re.search(arguments.k, name)]
    if not arguments.types:
        parser.error(f"no type matches {arguments.k}")
    random.Random(0).shuffle(arguments.types)  # so that a part of the sweep is a fair sample
    return arguments


def sweep(mode, names, arguments):
    path = arguments.folder / "results.json"
    results = read_results(path)

    def is_wanted(name):
        if mode != EAGER and ((EAGER, name) not in results or results[EAGER, name].status != Status.PASS):
            return False
        if (mode, name) not in results:
            return arguments.missing or not arguments.failed
        return results[mode, name].status != Status.PASS if arguments.failed else not arguments.missing

    tasks = [(mode, name) for name in names if is_wanted(name)]
    trial = functools.partial(try_type, folder=arguments.folder)
    for task, outcome in run_all(trial, tasks, arguments.jobs, arguments.seconds):
        merge_results(path, {task: outcome})
        if outcome.status != Status.PASS:
            print(*task, f"is {outcome.status}:", outcome.detail, flush=True)


def summarise(arguments):
    """Returns whether any type fails."""
    results, has_failures = read_results(arguments.folder / "results.json"), False
    for mode in arguments.mode:
        outcomes = [results[mode, name] for name in arguments.types if (mode, name) in results]
        counts = ", ".join(f"{count} {status}" for status, count in Counter(each.status for each in outcomes).items())
        print(f"== {mode}: {counts} ({sum(each.seconds for each in outcomes):.0f} CPU s)")
        has_failures |= any(each.failed for each in outcomes)
    return has_failures


def main():
    arguments = parse_arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    transformers.utils.logging.disable_progress_bar()
    torch.set_num_threads(1)
    gc.set_threshold(50_000, 20, 20)
    gc.freeze()  # or every full collection walks all of torch
    with compiling_quickly():
        for start in range(0, len(arguments.types), size := TYPES_PER_PROCESS * arguments.jobs):
            for mode in arguments.mode:
                sweep(mode, arguments.types[start : start + size], arguments)
    if arguments.accept:
        path, results = ROOT / "docs/coverage.md", read_results(arguments.folder / "results.json")
        if untried := [name for name in model_types() if (EAGER, name) not in results]:
            raise SystemExit(f"{len(untried)} types have not been shrunk yet: add --missing --mode {EAGER}")
        path.write_text(page.with_results(path.read_text(), model_types(), results))
    return int(summarise(arguments))


if __name__ == "__main__":
    sys.exit(main())
