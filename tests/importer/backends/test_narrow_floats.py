import torch

import fxhlo
from support import assert_same


def test_transposes_of_bfloat16_in_a_row():
    """With its simplifier off, one of XLA's passes would pile them up until it crashed."""

    def shuffled(x):
        return x.reshape(2, 32, 4, 4).transpose(1, 2).reshape(2, 128, 4).transpose(0, 1).reshape(128, 8).float()

    x = torch.randn(32, 32).bfloat16()
    assert_same(fxhlo.export(shuffled, (x,))(x), shuffled(x))
