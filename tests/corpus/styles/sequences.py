"""Language and speech."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from corpus.cases import case, ints


@case(ints(9, 5), ints(6, low=1))
class SortedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4, padding_idx=0), nn.LSTM(4, 3, batch_first=True, bidirectional=True)

    def forward(self, tokens, lengths):
        lengths, order = lengths.sort(0, descending=True)
        self.rnn.flatten_parameters()
        packed = pack_padded_sequence(self.embed(tokens)[order], lengths.data.tolist(), batch_first=True)
        out, (h, _) = self.rnn(packed)
        return pad_packed_sequence(out, batch_first=True)[0][order.sort()[1]], torch.cat([h[-2], h[-1]], 1)


@case([5, 4], ints(6, low=1))
class NumpySortedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 3, batch_first=True)

    def forward(self, x, lengths):
        lengths = lengths.cpu().numpy()
        order = np.argsort(-lengths, kind="stable")
        x = x.index_select(0, Variable(torch.from_numpy(order)))
        h = self.rnn(pack_padded_sequence(x, np.sort(lengths)[::-1].copy(), batch_first=True))[1]
        return h[0].index_select(0, torch.LongTensor(np.argsort(order)))


@case(ints(9, 4))
class WordModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = nn.Embedding(9, 4), nn.LSTM(4, 4, 2), nn.Linear(4, 9)
        self.out.weight = self.embed.weight

    def forward(self, tokens):
        weight = next(self.parameters()).data
        hidden = tuple(Variable(weight.new(2, tokens.size(0), 4).zero_()) for _ in range(2))
        out, hidden = self.rnn(self.embed(tokens.t()), hidden)
        return self.out(out.view(out.size(0) * out.size(1), out.size(2))), hidden


@case([5, 4], ints(6, low=1))
class AttentionByLengths(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)

    def forward(self, x, lengths):
        scores = self.score(x).squeeze(-1)
        mask = Variable(torch.ones(scores.size()))
        for i, length in enumerate(lengths):
            if length < 5:
                mask[i, length:] = 0
        scores.data.masked_fill_(mask.data.eq(0), -float("inf"))
        return torch.bmm(F.softmax(scores, -1).unsqueeze(1), x).squeeze(1)


@case([5, 4], ints(6, low=1))
class MaskToLongest(nn.Module):
    def forward(self, x, lengths):
        longest = lengths.data.max()
        mask = (
            Variable(torch.arange(0, longest).long().unsqueeze(0).expand(lengths.size(0), longest)) < lengths[:, None]
        )
        return (x[:, :longest] * mask.unsqueeze(-1).float()).sum(1) / lengths.float().unsqueeze(1)


@case([5, 4], ints(6, low=1))
class LastSteps(nn.Module):
    def forward(self, x, lengths):
        last = torch.stack([x[i, lengths[i] - 1] for i in range(len(x))])
        return last, torch.cat([row[: int(n)].mean(0, keepdim=True) for row, n in zip(x, lengths)])


@case([4])
class GreedyDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(5, 4), nn.GRUCell(4, 4), nn.Linear(4, 5)

    def forward(self, h):
        token = Variable(torch.LongTensor([1] * h.size(0)))
        outputs, finished = Variable(torch.zeros(4, h.size(0), 5)), torch.zeros(h.size(0), dtype=torch.bool)
        for t in range(4):
            h = self.cell(self.embed(token), h)
            outputs[t] = logits = self.out(h)
            token = logits.data.max(1)[1]
            finished |= token == 0
            if finished.all():
                break
        return outputs


@case([3, 4])
class Viterbi(nn.Module):
    def __init__(self):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(4, 4))
        self.transitions.data[0, :] = -100

    def forward(self, feats):
        score, pointers = feats[:, 0], []
        for t in range(1, feats.size(1)):
            score, best = (score.unsqueeze(2) + self.transitions + feats[:, t].unsqueeze(1)).max(1)
            pointers.append(best)
        paths = []
        for b in range(feats.size(0)):
            path = [score[b].argmax().item()]
            for best in reversed(pointers):
                path.append(best[b][path[-1]].item())
            paths.append(path[::-1])
        return score.max(1)[0], torch.LongTensor(paths)


@case([3, 6])
class BeamStep(nn.Module):
    def forward(self, logits):
        n = logits.size(0)
        scores, flat = logits.log_softmax(-1).view(n, -1).topk(3, 1)
        beams = torch.div(flat, 6, rounding_mode="floor") + torch.arange(0, n * 3, step=3).unsqueeze(1)
        ranked, order = torch.sort(logits[:, 0], descending=True)
        drop = torch.cumsum(ranked.softmax(-1), -1) > 0.8
        drop[..., 1:] = drop[..., :-1].clone()
        drop[..., 0] = 0
        return scores, logits.view(-1, 6)[beams.view(-1)], logits[:, 0].masked_fill(drop.scatter(1, order, drop), -9)


@case(ints(9, 5))
class GrowingPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.table, self.mask = nn.Embedding(9, 4), None, None
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0), 1)

    def forward(self, tokens):
        n = tokens.size(1)
        if self.table is None or n > self.table.size(0):
            angles = np.array([[pos / np.power(100, j / 4) for j in range(4)] for pos in range(n)])
            self.table = torch.FloatTensor(np.sin(angles))
        if self.mask is None or self.mask.size(0) != n:
            self.mask = torch.from_numpy(np.triu(np.ones((n, n)), k=1).astype("uint8")) == 1
        return self.encoder((self.embed(tokens) * 2 + self.table[:n]).transpose(0, 1), self.mask)


@case([2, 5, 4])
class RotaryCache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("inv_freq", 1.0 / 100 ** (torch.arange(0, 4, 2).float() / 4))
        self.cached = 0

    def forward(self, x):
        if x.shape[2] > self.cached:
            self.cached = x.shape[2]
            angles = torch.outer(torch.arange(self.cached).type_as(self.inv_freq), self.inv_freq)
            self.register_buffer("turns", torch.polar(torch.ones_like(angles), angles), persistent=False)
        return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * self.turns).flatten(3)


@case([3, 4])
class SegmentMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.memory = nn.MultiheadAttention(4, 2, batch_first=True), None

    def forward(self, x):
        if self.memory is None:
            self.memory = torch.zeros(1, 3, 4)
        keys = torch.cat([self.memory.expand(x.size(0), -1, -1), x], 1)
        out, scores = self.attention(x, keys, keys)
        self.memory = out.mean(0, keepdim=True).detach()
        shifted = torch.cat([scores.new_zeros(x.size(0), 3, 1), scores], -1).view(x.size(0), 7, 3)[:, 1:]
        return out, shifted.reshape_as(scores)


@case([3, 4])
class AdaptiveComputation(nn.Module):
    def __init__(self):
        super().__init__()
        self.step, self.halt = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, state):
        halting, updates, step = torch.zeros(state.shape[0], 3), torch.zeros(state.shape[0], 3), 0
        while ((halting < 0.9) & (updates < 4)).byte().any():
            running = (halting < 0.9).float()
            halting = halting + torch.sigmoid(self.halt(state)).squeeze(-1) * running
            updates = updates + running
            state = torch.tanh(self.step(state))
            step += 1
        return state, updates


@case([3, 4])
class SparseExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        x = x.view(-1, 4)
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        out, mask = torch.zeros_like(x), F.one_hot(chosen, 3).permute(2, 1, 0)
        for e in range(3):
            rank, rows = torch.where(mask[e])
            out.index_add_(0, rows, self.experts[e](x[None, rows].reshape(-1, 4)) * weights[rows, rank, None])
        return out


@case([4])
class DispatchedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def forward(self, x):
        top, chosen = self.gate(x).topk(2, dim=1)
        gates = torch.zeros(x.size(0), 3, requires_grad=True).scatter(1, chosen, top.softmax(1))
        experts, rows = torch.nonzero(gates.t()).unbind(1)
        parts = torch.split(x[rows], list((gates > 0).sum(0).numpy()), dim=0)
        stitched = torch.cat([expert(part) for expert, part in zip(self.experts, parts)]) * gates[rows, experts, None]
        return torch.zeros(x.size(0), 2).index_add(0, rows, stitched)


@case([3, 4])
class ExpertCapacity(nn.Module):
    def __init__(self):
        super().__init__()
        self.switch, self.experts = nn.Linear(4, 2), nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        x = x.view(-1, 4)
        top, routes = self.switch(x).softmax(-1).max(-1)
        lists = [torch.eq(routes, i).nonzero(as_tuple=True)[0] for i in range(2)]
        capacity, out = int(1.0 * len(x) / 2), x.new_zeros(x.shape)
        counts = x.new_tensor([len(each) for each in lists])
        for i in range(2):
            if len(lists[i]) > capacity:
                lists[i] = lists[i][:capacity]
            out[lists[i], :] = self.experts[i](x[lists[i], :])
        return out * top.view(-1, 1), counts


@case([6], ints(9))
class AdaptiveSoftmax(nn.Module):
    def __init__(self):
        super().__init__()
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(6, 9, [3, 6], div_value=2.0)

    def forward(self, x, target):
        return tuple(self.softmax(x, target))


@case([5])
class Sparsemax(nn.Module):
    def forward(self, x):
        z = torch.sort(x - x.max(1, keepdim=True)[0].expand_as(x), dim=1, descending=True)[0]
        ranks = torch.arange(start=1, end=6, step=1, dtype=x.dtype).view(1, -1).expand_as(z)
        inside = torch.gt(1 + ranks * z, torch.cumsum(z, 1)).type(x.type())
        self.output = torch.max(
            torch.zeros_like(x), z - ((inside * z).sum(1, True) - 1) / (inside * ranks).max(1, True)[0]
        )
        return self.output


@case(ints(9, 6))
class TextConvolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4, max_norm=1.0)
        for k in (2, 3):
            setattr(self, f"conv_{k}", nn.Conv2d(1, 2, (k, 4)))

    def forward(self, tokens):
        x = self.embed(tokens).unsqueeze(1)
        maps = [F.relu(getattr(self, f"conv_{k}")(x)).squeeze(3) for k in (2, 3)]
        return torch.cat([F.max_pool1d(m, m.size(2)).squeeze(2) for m in maps], 1)


@case([3, 4], ints(3, 3, low=1))
class LengthRegulator(nn.Module):
    def forward(self, x, durations):
        return pad_sequence([torch.repeat_interleave(row, d, dim=0) for row, d in zip(x, durations)], batch_first=True)


@case([3, 4], [3])
class DurationPath(nn.Module):
    def forward(self, x, log_durations):
        durations = torch.ceil(torch.exp(log_durations.clamp(max=1)))
        lengths = torch.clamp_min(durations.sum(1), 1).long()
        frames = torch.arange(int(lengths.max()), dtype=x.dtype)
        path = (frames < durations.cumsum(1)[..., None]).float()
        return (path - F.pad(path, [0, 0, 1, 0, 0, 0])[:, :-1]).transpose(1, 2) @ x


@case([64])
class SpectralMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask, self.window = nn.Conv1d(9, 9, 1), torch.hann_window(16)

    def forward(self, wave):
        if torch.min(wave) < -10.0:
            print("min value is", torch.min(wave))
        spectrum = torch.stft(wave, 16, 4, window=self.window.to(wave.device), return_complex=True)
        magnitude = spectrum.abs() * self.mask(torch.log1p(spectrum.abs())).sigmoid()
        return torch.istft(
            magnitude * torch.exp(1j * spectrum.angle()), 16, 4, window=self.window, length=wave.size(-1)
        )


@case([1, 20])
class SincFilters(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.n = nn.Parameter(torch.rand(3, 1)), torch.arange(-3.0, 0).view(1, -1)

    def forward(self, wave):
        self.n = self.n.to(wave.device)
        left = torch.sin(self.low.abs() @ self.n) / self.n * torch.from_numpy(np.hamming(7)[:3]).float()
        self.filters = torch.cat([left, self.low.abs(), torch.flip(left, dims=[1])], dim=1).view(3, 1, 7)
        return F.conv1d(F.pad(wave, (3, 3), "reflect"), self.filters)


@case([5, 4])
class OverlapAndAdd(nn.Module):
    def forward(self, signal):
        outer, (frames, length) = signal.size()[:-2], signal.size()[-2:]
        sub = math.gcd(length, 2)
        index = signal.new_tensor(torch.arange(0, frames + 1).unfold(0, length // sub, 1)).long().contiguous().view(-1)
        result = signal.new_zeros(*outer, frames + 1, sub)
        result.index_add_(-2, index, signal.view(*outer, -1, sub))
        return result.view(*outer, -1)


@torch.jit.script
def gated(a, b, channels):
    n = channels[0]
    total = a + b
    return torch.tanh(total[:, :n, :]) * torch.sigmoid(total[:, n:, :])


@case([2, 8])
class WaveLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 4, 2, dilation=2, padding=2))

    def forward(self, x):
        h = self.conv(x)[:, :, :-2]
        return x + gated(h, torch.zeros_like(h), torch.IntTensor([2]))


@case([6, 4], ints(5, 2, low=1), ints(7, low=4))
class ConnectionistLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(4, 5)

    def forward(self, x, targets, lengths):
        sizes = torch.IntTensor([2] * x.size(0))
        return F.ctc_loss(self.out(x).transpose(0, 1).log_softmax(2), targets, lengths, sizes, zero_infinity=True)


@case([6, 4])
class CollapsedRepeats(nn.Module):
    def forward(self, logits):
        best = torch.unique_consecutive(logits[0].argmax(-1))
        return best[best != 0], logits.max(-1).values.sum(1)


@case([8, 2])
class Periods(nn.Module):
    def forward(self, x):
        strength = abs(torch.fft.rfft(x, dim=1)).mean(0).mean(-1)
        strength[0] = 0
        period = x.shape[1] // torch.topk(strength, 1)[1].detach().cpu().numpy()[0]
        if 8 % period != 0:
            x = torch.cat([x, torch.zeros([x.shape[0], (8 // period + 1) * period - 8, 2])], dim=1)
        return x.reshape(x.shape[0], -1, period, 2).cumsum(2).reshape(x.shape[0], -1, 2)[:, :8]


@case([3, 2, 4, 4])
class ConvolutionalMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates, self.peephole = nn.Conv2d(4, 8, 3, padding=1), None

    def forward(self, x):
        if self.peephole is None:
            self.peephole = Variable(torch.zeros(1, 2, *x.shape[-2:]))
        h = c = Variable(torch.zeros([x.data.size()[0], 2] + list(x.data.size()[3:])))
        for frame in x.split(1, dim=1):
            i, f, o, g = self.gates(torch.cat((frame.squeeze(1), h), 1)).chunk(4, 1)
            c = F.sigmoid(f + c * self.peephole) * c + F.sigmoid(i) * F.tanh(g)
            h = F.sigmoid(o) * F.tanh(c)
        return h


@case([4, 3])
class DroppedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(3, 3, batch_first=True)
        self.raw = nn.Parameter(self.rnn.weight_hh_l0.data)
        del self.rnn._parameters["weight_hh_l0"]

    def forward(self, x):
        self.rnn.weight_hh_l0 = F.dropout(self.raw * 1, 0.2, self.training)
        if self.training:
            x = Variable(x.data.new(x.size(0), 1, 3).bernoulli_(0.5), requires_grad=False).expand_as(x) * x
        return self.rnn(x)[0]
