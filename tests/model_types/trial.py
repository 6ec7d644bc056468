"""One model type: shrunk and saved, and then given to `fxhlo check` as a user would give it."""

import contextlib
import functools
import io
import shutil
import time
from unittest import mock

import torch

from conformance.outcomes import Outcome, Status
from fxhlo.checking import checker
from fxhlo_tools import cli
from fxhlo_tools.sources import hub, hub_inputs
from fxhlo_tools.sources.hub_location import Location
from fxhlo_tools.terminal import Terminal
from shrinking import shrunk_type

EAGER, STATIC, DYNAMIC = MODES = ("eager", "static", "dynamic")
NO_EXAMPLE = "no example input is known"
RETRACED = "traced again"  # the detail of a pass that needed more than one module


def try_type(mode, name, folder):
    start = time.process_time()
    status, detail = save(name, folder / name) if mode == EAGER else check(mode, folder / name)
    return Outcome(status, detail.replace(str(folder), "."), round(time.process_time() - start, 1))


def save(name, folder):
    notes, models = [], []

    def run(module):
        notes.clear()
        processor = functools.partial(hub.image_processor, module.config)
        hub.turn_off_caches(module.config)
        models.append(hub_inputs.with_example(module, name, notes.append, processor))

    shutil.rmtree(folder, ignore_errors=True)
    try:
        module = shrunk_type(name, run)
        calibrate(module, models[-1].kwargs)
        module.save_pretrained(folder)
    except Exception as error:
        return Status.LEFT_OUT, f"{type(error).__name__}: {' '.join(str(error).split())}"
    return Status.PASS, " ".join([*models[-1].kwargs, *notes])


def calibrate(module, kwargs):
    """With the statistics that batch norms start with, the activations of a deep network underflow to zero."""
    if norms := [each for each in module.modules() if isinstance(each, torch.nn.modules.batchnorm._BatchNorm)]:
        for norm in norms:
            norm.train().momentum = 1.0
        with contextlib.suppress(ValueError), torch.no_grad():  # at a norm with one value for each channel
            module(**kwargs)
        module.eval()


def dynamic_flags(folder):
    """The batch and the lengths vary, each if eager takes a second size of it. Empty if it takes none."""
    model, other = hub.load(str(folder), Location(str(folder)), None, Terminal()), {}
    for name, size in model.sizes().items():
        sizes = {"batch": [3]} | dict.fromkeys(("length", "decoder_length"), (size + max(5, size // 4), 2 * size))
        for each in sizes.get(name, ()):
            with contextlib.suppress(Exception), torch.no_grad():
                model.module(**model.with_sizes(other | {name: each}).kwargs)
                other[name] = each
                break
    at = ",".join(f"{name}={size}" for name, size in other.items())
    return ["--dynamic", ",".join(other), "--at", at] if other else []


def check(mode, folder):
    out, err = io.StringIO(), io.StringIO()
    flags = dynamic_flags(folder) if mode == DYNAMIC else []
    if mode == DYNAMIC and not flags:
        return Status.LEFT_OUT, "eager takes no second size"
    imports = mock.patch.object(checker, "import_captured", wraps=checker.import_captured)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), imports as imported:
        status = cli.main(["check", f"hf:{folder}", "--reproducer", str(folder / "reproducer"), *flags])
    (folder / f"{mode}.log").write_text(out.getvalue() + err.getvalue())
    if status == 0:
        return Status.PASS, RETRACED * (imported.call_count > 1)
    text = " ".join((out.getvalue() or err.getvalue()).split())[:600]
    return Status.WRONG if out.getvalue() else Status.REFUSED, text
