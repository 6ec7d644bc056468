"""python -m tools.bench [--only SECTION ...]"""

import argparse
import importlib.metadata
import json
import os
import re
import sys
from pathlib import Path

import torch
from tools.bench import bounds, calls, families, report, single_ops, verdict, whole_models
from tools.bench.contenders import IMPORTERS
from tools.bench.measuring import Figures, own_process
from tools.bench.models import MODELS

_SECTIONS = {
    "models": whole_models.measure_models,
    "cache": whole_models.measure_cache,
    "growth": whole_models.measure_growth,
    "bounds": bounds.measure_bounds,
    "peak": calls.measure_peak,
    "decoding": calls.measure_decoding,
    "overhead": calls.measure_overhead,
    "families": families.measure_families,
    "ops": single_ops.measure_ops,
    "verdict": verdict.measure_verdict,
}


def _machine(call: argparse.Namespace) -> str:
    processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[:1]
    card = [torch.cuda.get_device_name()] if call.device == "cuda" else []
    packages = ["torch", "jax", *(tool for tool in call.tools if tool in IMPORTERS and tool != "fxhlo")]
    versions = [f"{package} {importlib.metadata.version(package)}" for package in packages]
    return ", ".join([*card, *processor, f"{len(os.sched_getaffinity(0))} cores", *versions])


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tools.bench", description="Compare fxhlo with its peers and with eager."
    )
    parser.add_argument("--only", nargs="+", choices=_SECTIONS, default=list(_SECTIONS), help="the sections to run")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--tools", nargs="+", choices=[*IMPORTERS, "eager", "torch.compile"], help="beside fxhlo")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--random-weights", action="store_true", help="build the models and download nothing")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the raw figures")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the models' figures, as PNG or SVG")
    call = parser.parse_args()
    installed = [tool for tool, contender in IMPORTERS.items() if contender.is_installed]
    default = [*installed, "eager"] if call.device == "cpu" else ["eager", "torch.compile"]
    call.tools = list(dict.fromkeys(["fxhlo", *(call.tools or default)]))
    # The workers read these when they start. Several of them share a GPU.
    os.environ.update(
        JAX_PLATFORMS=call.device, XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_DISABLE_PROGRESS_BARS="1"
    )

    figures: Figures = {"machine": _machine(call)}
    for section in call.only:
        print(f"Measuring {section}", file=sys.stderr)
        with own_process() as worker:
            figures[section] = worker(_SECTIONS[section], call)
        if call.json:
            call.json.write_text(json.dumps(figures, indent=1))
    print("\n".join(report.tables(figures)))
    if call.chart and "models" in figures:
        report.draw(figures["models"], call.chart)


if __name__ == "__main__":
    main()
