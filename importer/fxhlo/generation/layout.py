"""What a generator's modules were made for."""

from dataclasses import dataclass

import torch

CHUNK = 64


@dataclass(frozen=True)
class Layout:
    batch: int
    max_length: int  # of a row: padding, prompt and new tokens
    chunk: int  # the most tokens that `prefill` takes
    takes_padding: bool  # whether a padded prompt gives what it gives in eager
    is_recurrent: bool


def filled(rows: torch.Tensor, length: int) -> torch.Tensor:
    """Ids or a mask, with zeros on the right."""
    return torch.nn.functional.pad(rows, (0, length - rows.shape[1]))
