"""The mutation score of `fxhlo.check`. The exit status is 1 if a fault passes, or a right back end fails."""

import argparse
import logging
import re
import sys
import tempfile
import warnings
from pathlib import Path

import torch

import fxhlo

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import compiling_quickly

from .score import DTYPES, MODELS, build, outcomes

LOCATED = 0.98


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.mutation", description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the models, such as `bert float32`, that match")
    parser.add_argument("--faults", type=int, default=10, help="how many to plant in each model (default: 10)")
    parser.add_argument("--backends", default="cpu,iree,interpreter", help="the right ones, which must raise no alarm")
    parser.add_argument("--seed", type=int, default=0)
    call = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    # Torch has no Fourier transform in bfloat16.
    cases = [(name, kind) for name in MODELS for kind in DTYPES if (name, kind) != ("fnet", "bfloat16")]
    found, alarms, checks = [], 0, 0
    for name, kind in (case for case in cases if re.search(call.k, " ".join(case))):
        model, kwargs = build(name, DTYPES[kind])
        for backend in filter(None, call.backends.split(",")):
            report = fxhlo.check(model, (), kwargs, backend=backend, every_node=True)
            alarms, checks = alarms + (not report.ok), checks + 1
            if not report.ok:
                print(name, kind, "false alarm:", report, flush=True)
        with tempfile.TemporaryDirectory() as cache, compiling_quickly():
            for outcome in outcomes(name, DTYPES[kind], call.faults, call.seed, cache):
                found.append(outcome)
                if outcome.matters and not outcome.is_located:
                    print(name, kind, outcome.mutant, "is not located" if outcome.fails else "PASSES", flush=True)
    print("| Fault | Planted | Move a result | Fail | Located | Most modules |\n| --- | --- | --- | --- | --- | --- |")
    for kind in [*dict.fromkeys(each.kind for each in found), "all"]:
        planted = [each for each in found if kind in (each.kind, "all")]
        moving = [each for each in planted if each.matters]
        counts = len(planted), len(moving), sum(each.fails for each in moving), sum(each.is_located for each in moving)
        print("|", kind, *(f"| {n}" for n in (*counts, max((each.modules for each in planted), default=0))), "|")
    print(f"{alarms} false alarms in {checks} checks")
    return int(bool(alarms) or counts[2] < counts[1] or counts[3] < LOCATED * counts[1])


if __name__ == "__main__":
    sys.exit(main())
