"""One head of causal self-attention, small enough to read as StableHLO.

fxhlo dump docs/examples/attention.py:example
fxhlo check docs/examples/attention.py:example --dynamic batch,length --at batch=5,length=11
"""

import torch


class Attention(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.width = width
        self.project = torch.nn.Linear(width, 3 * width, bias=False)

    def forward(self, x):
        query, key, value = self.project(x).split(self.width, dim=-1)
        scores = torch.einsum("bqc,bkc->bqk", query, key) / self.width**0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        return scores.masked_fill(future, -torch.inf).softmax(-1) @ value


def example():
    return Attention(width=16), (torch.randn(2, 8, 16),)
