"""Random numbers from Threefry-2x32, a counter-based generator, in plain integer ops.

`rng_bit_generator` has no dynamic form and gives other bits on each back end. The state is four 32-bit words: the seed,
and the number of calls so far. A draw's key is a hash of that state, of which draw in the module it is, and of the
iterations of the loops around it, so no state is threaded through the graph.
"""

from collections.abc import Sequence

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo.builder import current
from fxhlo_maps.hlo.dtypes import TensorType
from fxhlo_maps.hlo.sizes import Size
from fxhlo_maps.hlo.value import Operand, Value

_WORD = torch.uint32
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
Pair = tuple[Value, Value]


def initial_random_state(seed: int) -> torch.Tensor:
    return torch.tensor([seed % 2**32, (seed >> 32) % 2**32, 0, 0], dtype=_WORD)


def next_random_state(state: Value) -> Value:
    *seed, low, high = (hlo.slice_axis(state, 0, index, 1) for index in range(4))
    return hlo.concatenate([*seed, low + 1, high + (low + 1 == 0).to(_WORD)], 0)


def threefry(key: Pair, left: Operand, right: Operand) -> Pair:
    """Twenty rounds, as in Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011)."""
    schedule = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = key[0] + left, key[1] + right
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << rotation) | (y >> (32 - rotation))) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return x, y


def _draw_key() -> Pair:
    builder = current()
    if builder.random_state is None:
        builder.random_state = builder.argument(TensorType((4,), _WORD))
    seed_low, seed_high, calls_low, calls_high = (
        hlo.select_index(builder.random_state, 0, index) for index in range(4)
    )
    key = threefry((seed_low, seed_high), calls_low, calls_high)
    for iteration in builder.scope.iterations:
        key = threefry(key, iteration.to(_WORD), 0)
    return key


def random_words(shape: Sequence[Size]) -> Pair:
    """Two tensors of independent uint32 bits."""
    key, builder = _draw_key(), current()
    builder.draws += 1
    positions = hlo.reshape(hlo.arange(hlo.sizes.product(shape), _WORD), shape)
    return threefry(key, positions, builder.draws)


def random_uniform(shape: Sequence[Size], dtype: torch.dtype) -> Value:
    """Multiples of the dtype's spacing below 1, in [0, 1)."""
    first, second = random_words(shape)
    if hlo.stored(dtype) == torch.float64:
        return ((first >> 11).to(dtype) * 2.0**32 + second.to(dtype)) * 2.0**-53
    digits = round(1 / torch.finfo(hlo.stored(dtype)).eps).bit_length()
    return ((first >> (32 - digits)).to(torch.float32) * 2.0**-digits).to(dtype)
