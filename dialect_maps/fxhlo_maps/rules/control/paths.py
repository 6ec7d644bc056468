"""What a module holds in the place of a path that raises, or that was not traced."""

from typing import Any

import torch

from fxhlo_maps import hlo
from fxhlo_maps.errors import UNTRACED
from fxhlo_maps.hlo import Operand
from fxhlo_maps.registry import rule


def expect(condition: Any, answer: bool, message: str) -> None:
    if bool(condition) is not answer:
        raise RuntimeError(message)


@rule(expect)
def expect_answer(condition: Operand, answer: bool, message: str) -> None:
    """On a path that was not traced, the results are wrong for good data. So no option drops that check."""

    def holds() -> hlo.Value:
        truth = hlo.as_value(condition, torch.bool)
        return truth if answer else ~truth

    if message.startswith(UNTRACED) or hlo.makes_checks():
        hlo.mark_check(holds, message)
