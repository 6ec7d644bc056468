"""Connectionist temporal classification: the total probability of every way to align a transcript with its frames."""

import math
from typing import NamedTuple

import torch

from fxhlo_maps import hlo
from fxhlo_maps.hlo import TensorType, Value
from fxhlo_maps.registry import rule
from fxhlo_maps.rules.nn.spatial import along

aten = torch.ops.aten

Lengths = Value | list[int]


def _log_sum(terms: Value, axis: int) -> Value:
    peak = hlo.reduce_max(terms, [axis], keepdim=True)
    peak = hlo.select(peak == -math.inf, 0, peak)
    return hlo.log(hlo.reduce_sum(hlo.exp(terms - peak), [axis])) + hlo.squeeze(peak, [axis])


def _column(lengths: Lengths) -> Value:
    vector = hlo.flatten(lengths).to(hlo.INDEX) if isinstance(lengths, Value) else hlo.constant(lengths, hlo.INDEX)
    return hlo.unsqueeze(vector, 1)


def _moved(states: Value, by: int) -> Value:
    return hlo.pad_axis(states, -math.inf, 1, by, -by) if states.shape[1] != 1 else hlo.full_like(states, -math.inf)


class Lattice(NamedTuple):
    """The states of a transcript are its labels with blanks around each. Scores are logarithms of probabilities."""

    labels: Value  # [batch, states]
    emissions: Value  # [frames, batch, states]
    may_skip: Value  # whether the blank before a state may be left out
    is_final: Value
    frames: Value  # [batch, 1]

    @classmethod
    def of(cls, scores: Value, targets: Value, frames: Lengths, lengths: Lengths, blank: int) -> "Lattice":
        longest = targets.shape[-1] if isinstance(lengths, Value) else max(lengths)
        frames, lengths = _column(frames), _column(lengths)
        hlo.check(lambda: (frames >= 0) & (frames <= scores.shape[0]), "an input length exceeds the frames")
        hlo.check(lambda: (lengths >= 0) & (lengths <= longest), "a target length exceeds the targets")
        state = hlo.iota([scores.shape[1], 2 * longest + 1], 1)
        if targets.rank == 1:  # the transcripts lie end to end
            hlo.check(
                lambda: hlo.reduce_sum(lengths, [0]) == targets.numel, "the target lengths must add up to the targets"
            )
            starts = hlo.cumulative_sum(lengths, 0) - lengths
        else:
            starts = hlo.iota(lengths.shape, 0) * targets.shape[1]
        is_label = ((state & 1) == 1) & (state < 2 * lengths)
        given = hlo.take(hlo.flatten(targets), hlo.select(is_label, starts + state / 2, 0), 0).to(hlo.INDEX)
        labels = hlo.select(is_label, given, blank)
        earlier = hlo.take(labels, hlo.maximum(hlo.arange(state.shape[1]) - 2, 0), 1)
        emissions = hlo.gather(scores, hlo.coordinates(labels, 1), [1, 2], at=1)
        is_final = (state == 2 * lengths) | (state == 2 * lengths - 1)
        return cls(labels, emissions, labels != earlier, is_final, frames)

    def forwards(self) -> Value:
        """The score of reaching each state after 0, 1, 2... frames."""
        count = self.emissions.shape[0]

        def step(frame: Value, last: Value, every: Value) -> list[Value]:
            ways = [last, _moved(last, 1), hlo.select(self.may_skip, _moved(last, 2), -math.inf)]
            reached = _log_sum(hlo.stack(ways, 0), 0) + hlo.select_index(self.emissions, 0, frame)
            return [reached, hlo.update_slice(every, hlo.unsqueeze(reached, 0), 0, frame + 1)]

        start = self._only(hlo.iota(self.labels.shape, 1) == 0)
        return hlo.for_loop(count, step, [start, hlo.broadcast_to(start, [count + 1, *start.shape])])[1]

    def backwards(self) -> Value:
        """For each frame, the score of going on from each state to the end."""
        count = self.emissions.shape[0]

        def step(done: Value, later: Value, every: Value) -> list[Value]:
            frame = (count - 1) - done
            ways = [later, _moved(later, -1), _moved(hlo.select(self.may_skip, later, -math.inf), -2)]
            onward = hlo.select(frame == self.frames - 1, self._only(self.is_final), _log_sum(hlo.stack(ways, 0), 0))
            every = hlo.update_slice(every, hlo.unsqueeze(onward, 0), 0, frame)
            return [onward + hlo.select_index(self.emissions, 0, frame), every]

        return hlo.for_loop(count, step, [self._only(self.is_final), self.emissions])[1]

    def _only(self, allowed: Value) -> Value:
        return hlo.select(allowed, hlo.as_value(0, self.emissions.dtype), -math.inf)


@rule(aten._ctc_loss)
def ctc_loss(
    scores: Value,
    targets: Value,
    frames: Lengths,
    lengths: Lengths,
    blank: int,
    zero_infinity: bool,  # applied by the caller
    *,
    out: list[TensorType],
) -> list[Value]:
    lattice = Lattice.of(scores, targets, frames, lengths, blank)
    reached = lattice.forwards()
    last = hlo.gather(reached, [hlo.flatten(lattice.frames), hlo.arange(scores.shape[1])], [0, 1])
    loss = -_log_sum(hlo.select(lattice.is_final, last, -math.inf), 1)
    frame, state = (hlo.iota(reached.shape, axis) for axis in (0, 2))
    reached = hlo.select((frame <= lattice.frames) & (state <= 2 * _column(lengths)), reached, -math.inf)
    kept = hlo.pad(reached, -math.inf, [-1, 0, 0], [0, 0, out[1].shape[2] - reached.shape[2]])
    return [loss, hlo.swap_axes(kept, 0, 1)]


@rule(aten._ctc_loss_backward)
def ctc_loss_backward(
    grad: Value,
    scores: Value,
    targets: Value,
    frames: Lengths,
    lengths: Lengths,
    loss: Value,
    saved: Value,  # only as wide as the example's longest transcript, so it is computed again
    blank: int,
    zero_infinity: bool,
) -> Value:
    """As in eager, this is the gradient by the inputs of the log-softmax that gave the scores."""
    lattice = Lattice.of(scores, targets, frames, lengths, blank)
    through = hlo.slice_axis(lattice.forwards(), 0, 1, scores.shape[0]) + lattice.backwards()
    shares = hlo.exp(through + along(loss, through, 1))
    by_scores = hlo.scatter(hlo.exp(scores), hlo.coordinates(lattice.labels, 1), [1, 2], -shares, 1, hlo.add)
    impossible = along(loss == math.inf, scores, 1)
    by_scores = hlo.select(impossible, 0 if zero_infinity else math.nan, by_scores * along(grad, scores, 1))
    return hlo.select(hlo.iota(scores.shape, 0) < lattice.frames, by_scores, 0)
