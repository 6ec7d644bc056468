"""Each program has its own stream of random numbers."""

import torch

import fxhlo


def test_two_programs_differ_and_the_seed_repeats_both():
    def draws():
        torch.manual_seed(3)
        return [fxhlo.export(torch.rand_like, (torch.ones(9),))(torch.ones(9)).tolist() for _ in range(2)]

    first, second = draws()
    assert first != second and draws() == [first, second]


def test_a_loops_condition_draws_anew_each_time():
    def flips(count):
        return torch.while_loop(lambda n: (torch.rand(()) < 0.5) & (n < 50), lambda n: (n + 1,), (count,))[0]

    program = fxhlo.export(flips, (torch.tensor(0),))
    counts = [int(program(torch.tensor(0))) for _ in range(200)]
    assert {0, 1, 2, 3} <= {*counts} and max(counts) < 50
