"""The flags that become options of `fxhlo.export`, for every subcommand that imports a model."""

import argparse
from typing import Any


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("import options")
    group.add_argument("--device", metavar="NAME", help="the PJRT backend, such as cpu or cuda (default: JAX's)")
    group.add_argument(
        "--checks", action="store_true", default=None, help="check indices, divisors and assertions at run time"
    )


def from_call(call: argparse.Namespace) -> dict[str, Any]:
    """The options that the call sets. The defaults are the library's."""
    options = {
        "device": call.device,
        "checks": call.checks,
    }
    return {name: value for name, value in options.items() if value is not None}
