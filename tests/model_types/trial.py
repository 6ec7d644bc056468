"""One model type: shrunk and saved, and then given to `fxhlo check` as a user would give it."""

import contextlib
import functools
import io
import json
import shutil
import time

from fxhlo_tools import cli
from fxhlo_tools.sources import hub, hub_inputs
from shrinking import NotShrunk, shrunk_type

from ..conformance.outcomes import Outcome, Status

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
        shrunk_type(name, run).save_pretrained(folder)
    except (NotShrunk, ImportError, AttributeError, ValueError) as error:
        return Status.LEFT_OUT, f"{type(error).__name__}: {' '.join(str(error).split())}"
    (folder / "sizes.json").write_text(json.dumps(models[-1].sizes()))
    return Status.PASS, " ".join([*models[-1].kwargs, *notes])


def dynamic_flags(folder):
    """The batch and the lengths vary, and the second call has another size of each."""
    sizes = json.loads((folder / "sizes.json").read_text())
    other = {name: size + max(5, size // 4) for name, size in sizes.items() if name in ("length", "decoder_length")}
    other = {"batch": 3} | other
    return ["--dynamic", ",".join(other), "--at", ",".join(f"{name}={size}" for name, size in other.items())]


def check(mode, folder):
    out, err = io.StringIO(), io.StringIO()
    flags = dynamic_flags(folder) if mode == DYNAMIC else []
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = cli.main(["check", f"hf:{folder}", "--reproducer", str(folder / "reproducer"), *flags])
    (folder / f"{mode}.log").write_text(out.getvalue() + err.getvalue())
    if status == 0:
        return Status.PASS, RETRACED * (RETRACED in out.getvalue())
    text = " ".join((out.getvalue() or err.getvalue()).split())[:600]
    return Status.WRONG if out.getvalue() else Status.REFUSED, text
