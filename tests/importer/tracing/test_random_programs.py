"""Seeded programs of branches, loops, jumps and writes give eager's results and gradients on every input."""

import os
import random
import runpy

import pytest
import torch

import fxhlo
from support import assert_same, first_trace

NAMES = "abc"
HEAD = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return self.body(y := super().forward(x), x).sum() + y.sum()

    def body(self, y, x):
        a, b, c, n, total = y * 1, y.sin(), x * 0.5, 1, y.sum()
"""


def statements(chance, depth, in_loop, writes):
    def name():
        return chance.choice(NAMES)

    def test():
        return chance.choice([f"x[{chance.randrange(3)}] > 0", f"{name()}.sum() > 0.1", "(x > 0).any()", "n > 1"])

    for _ in range(chance.randint(1, 3)):
        kind = chance.choice(["set", "set", "write", "count", "jump", *["if", "if", "for", "while"] * (depth > 0)])
        if kind == "set":
            yield f"{name()} = " + chance.choice(
                [f"{name()}.cos() - {name()} * 0.5", name(), f"{name()} + x[x > 0].sum()"]
            )
        elif kind == "write":
            yield chance.choice(writes).format(name(), name())
        elif kind == "count":
            yield "n += 1"
        elif kind == "jump":
            yield f"if {test()}:"
            yield "    " + chance.choice([f"return {name()} * n", *["break", "continue"] * (in_loop == "for")])
        else:
            head = {"if": f"if {test()}:", "for": "for _ in range(2):", "while": f"while n < 3 and {name()}.sum() > 0:"}
            yield head[kind]
            yield from ["    n += 1"] * (kind == "while")
            yield from (
                "    " + line for line in statements(chance, depth - 1, in_loop if kind == "if" else kind, writes)
            )
            if kind == "if" and chance.random() < 0.5:
                yield "else:"
                yield from ("    " + line for line in statements(chance, depth - 1, in_loop, writes))


def build(seed, folder, writes):
    chance = random.Random(seed)
    lines = [
        *statements(chance, 2, None, writes),
        *statements(chance, 1, None, writes),
        "return a + b * 2 + c * n + total",
    ]
    path = folder / "net.py"
    path.write_text(HEAD + "".join(f"        {line}\n" for line in lines))
    print(path.read_text())
    return runpy.run_path(str(path))["Net"](3, 3)


SEEDS = range(int(os.environ.get("FXHLO_EXAMPLES", 5)))
INPUTS = [torch.tensor(row) for row in ([1.0, 2, 0.5], [-1.0, -2, -3], [1.0, -2, 0.3], [-0.4, 3, -1], [-2.0, -1, 2])]


@pytest.mark.parametrize("seed", SEEDS)
def test_results(seed, tmp_path):
    model = build(seed, tmp_path, ["{} += {} * 0.3", "{}[1:].mul_(0.5)", "{}[0] = {}[2] + 1"])
    program = fxhlo.export(model, (INPUTS[0],))
    for x in INPUTS:
        assert_same((program if program.signature.has_status else first_trace(program))(x), model(x))


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients(seed, tmp_path):
    model = build(seed + 1000, tmp_path, ["{0} = {0} * 1; {0} += y", "total += {}.sum() * y[0]"])
    expected = [(loss := model(x), torch.autograd.grad(loss, model.bias)[0]) for x in INPUTS]
    program = fxhlo.export_gradients(model, (INPUTS[0],))
    for index, (x, eagers) in enumerate(zip(INPUTS, expected)):
        try:
            loss, gradients = program(x)
        except fxhlo.InputError as error:
            assert index and program.signature.has_status, error
        else:
            assert_same((loss, gradients["bias"]), eagers)
