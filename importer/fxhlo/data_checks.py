"""Checks of a call's data: token ids on the host, and the status of a module built with `checks=True`."""

from typing import Any

import torch

from fxhlo import modules
from fxhlo_maps.errors import InputError

aten = torch.ops.aten

STATUS = "status"
MESSAGES = "fxhlo.checks"  # the attribute of the status result that says what each number means, from 1 on


def raise_failed_check(module: Any, status: int) -> None:
    *_, labels = modules.main_of(module).attributes["res_attrs"]
    raise InputError(labels[MESSAGES][status - 1].value)
