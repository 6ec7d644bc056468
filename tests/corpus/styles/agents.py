"""Reinforcement learning, memories, recommenders and other learners."""

import itertools
import math
from collections import OrderedDict, namedtuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.autograd import Function, Variable

from corpus.cases import case, flags, ints


@case([4], [2])
class SquashedPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.log_std = nn.Linear(4, 2), nn.Parameter(-0.5 * torch.ones(2))

    def forward(self, state, action):
        pi = D.Normal(self.mean(state), self.log_std.exp())
        log_prob = pi.log_prob(action).sum(axis=-1)
        log_prob -= (2 * (np.log(2) - action - F.softplus(-2 * action))).sum(axis=1)
        squashed = D.TransformedDistribution(pi, [D.TanhTransform(cache_size=1)])
        return log_prob, pi.entropy().mean(), squashed.log_prob(torch.tanh(action) * 0.9)


@case([4])
class SampledPolicy(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)

    def forward(self, state):
        policy = D.Categorical(F.softmax(self.head(state), dim=-1))
        action = policy.sample()
        return (
            action,
            policy.log_prob(action),
            F.gumbel_softmax(policy.logits, hard=True),
            policy.probs.multinomial(1).data,
        )


@case([4])
class NoisyLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.sigma = nn.Parameter(torch.randn(3, 4)), nn.Parameter(torch.full((3, 4), 0.1))
        self.register_buffer("epsilon", torch.zeros(3, 4))

    def forward(self, x):
        if self.training:
            torch.randn(self.epsilon.size(), out=self.epsilon)
        q = F.linear(x, self.mu + self.sigma * Variable(self.epsilon))
        return q - q.mean(1).unsqueeze(1).expand(x.size(0), 3)


@case([5], [], flags())
class CategoricalProjection(nn.Module):
    def forward(self, logits, rewards, done):
        n, p = logits.size(0), logits.softmax(1)
        b = (rewards.unsqueeze(1) + (1 - done).unsqueeze(1) * 0.9 * torch.linspace(-2, 2, 5)).clamp(-2, 2) + 2
        low, high = b.floor().to(torch.int64), b.ceil().to(torch.int64)
        low[(high > 0) * (low == high)] -= 1
        high[(low < 4) * (low == high)] += 1
        m, offset = logits.new_zeros(n, 5), torch.arange(0, n * 5, 5).unsqueeze(1).expand(n, 5).to(low)
        m.view(-1).index_add_(0, (low + offset).view(-1), (p * (high.float() - b)).view(-1))
        m.view(-1).index_add_(0, (high + offset).view(-1), (p * (b - low.float())).view(-1))
        return m


@case([4], [4], flags(4))
class Advantages(nn.Module):
    def forward(self, values, rewards, masks):
        gae, returns = 0, []
        for t in reversed(range(3)):
            gae = rewards[:, t] + 0.99 * values[:, t + 1] * masks[:, t] - values[:, t] + 0.9 * masks[:, t] * gae
            returns.insert(0, gae + values[:, t])
        advantage = torch.stack(returns, 1)
        return (advantage - advantage.mean()) / (advantage.std() + np.finfo(np.float32).eps.item())


@case([3])
class RunningNormaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean, self.count = torch.zeros(3), 1e-4

    def forward(self, x):
        total = self.count + x.shape[0]
        self.mean = self.mean + (x.detach().mean(0) - self.mean) * x.shape[0] / total
        self.count = total
        return torch.clamp(x - self.mean, -5, 5)


@case([3])
class NumpyNormaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high = np.array([-2.0, -1, -3], dtype=np.float32), np.array([2.0, 1, 3], dtype=np.float32)
        self.fc = nn.Linear(3, 2)

    def forward(self, state):
        state = np.clip(np.array(state.detach()), self.low, self.high) / (self.high - self.low)
        return self.fc(torch.Tensor(state)).tanh() * torch.as_tensor(self.high[:2])


@case([4])
class MomentumQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(4, 3), nn.Linear(4, 3).requires_grad_(False)
        self.register_buffer("queue", torch.randn(3, 24))
        self.register_buffer("pointer", torch.zeros(1, dtype=torch.long))

    def forward(self, x):
        with torch.no_grad():
            for q, k in zip(self.query.parameters(), self.key.parameters()):
                k.data = k.data * 0.9 + q.data * 0.1
            keys = F.normalize(self.key(x), dim=1)
        logits = torch.einsum("nc,ck->nk", [self.query(x), self.queue.clone().detach()])
        at = int(self.pointer)
        self.queue[:, at : at + keys.shape[0]] = keys.T
        self.pointer[0] = (at + keys.shape[0]) % 24
        return logits


@case([4], lambda n: torch.randperm(9)[:n])
class MemoryBank(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.randn(9, 4))
        self.register_buffer("params", torch.tensor([0.5, -1.0]))

    def forward(self, x, y):
        out = torch.exp(x @ self.memory.clone().t() * self.params[0].item())
        if self.params[1].item() < 0:
            self.params[1] = out.mean().detach() * 9
        with torch.no_grad():
            rows = torch.index_select(self.memory, 0, y.view(-1)).mul_(0.5).add_(torch.mul(x, 0.5))
            self.memory.index_copy_(0, y, F.normalize(rows))
        return torch.div(out, self.params[1].item()).contiguous()


@case([3, 4], ints(2, 3))
class InnerLoop(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 2)

    def forward(self, x, y):
        fast = OrderedDict(self.net.named_parameters())
        for _ in range(2):
            loss = F.cross_entropy(F.linear(x, *fast.values()).flatten(0, 1), y.flatten())
            grads = torch.autograd.grad(loss, fast.values(), create_graph=True)
            fast = OrderedDict((name, p - 0.1 * g) for (name, p), g in zip(fast.items(), grads))
        return F.linear(x, *fast.values())


@case([4], ints(3))
class SignAttack(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 3)

    def forward(self, x, y):
        moved = Variable(x.data.clone(), requires_grad=True)
        for _ in range(2):
            with torch.enable_grad():
                loss = F.cross_entropy(self.net(moved), y)
            (slope,) = torch.autograd.grad(loss, [moved])
            moved.data = torch.min(torch.max(moved.data + 0.1 * slope.data.sign(), x.data - 0.15), x.data + 0.15)
        return self.net(moved)


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.neg() * ctx.scale, None


@case([4])
class WarmedReversal(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.iteration = nn.Linear(4, 1), 0

    def forward(self, x):
        if self.training:
            self.iteration += 1
        scale = float(2.0 / (1.0 + np.exp(-10 * self.iteration / 100)) - 1.0)
        return self.fc(Reverse.apply(x, scale)).sigmoid()


@case([4])
class FixedPoint(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        with torch.no_grad():
            z = torch.zeros_like(x)
            for self.iterations in range(12):
                z, before = torch.tanh(0.3 * self.fc(z) + x), z
                if torch.norm(z - before) < 1e-2:
                    break
        z = torch.tanh(0.3 * self.fc(z) + x)
        if z.requires_grad:
            z.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        return z


@case([2])
class AdaptiveSolver(nn.Module):
    def __init__(self):
        super().__init__()
        self.field = nn.Linear(2, 2)

    def forward(self, y):
        t, dt = 0.0, 0.3
        while t < 1.0:
            k1 = self.field(y).tanh()
            k2 = self.field(y + dt * k1).tanh()
            if ((k2 - k1).abs().max() * dt).item() < 0.1:
                y, t = y + dt * (k1 + k2) / 2, t + dt
            else:
                dt /= 2
        return y


@case([2])
class PhysicsResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1))

    def forward(self, points):
        x, t = (torch.tensor(points[:, i : i + 1], requires_grad=True).float() for i in range(2))
        u = self.net(torch.cat([x, t], dim=1))
        u_x, u_t = torch.autograd.grad(u, (x, t), torch.ones_like(u), create_graph=True)
        return u_t + u * u_x - 0.01 / np.pi * torch.autograd.grad(u_x.sum(), x, create_graph=True)[0]


@case([3, 4])
class Spiking(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.v = nn.Linear(4, 4), 0.0

    def forward(self, x):
        self.v, spikes = 0.0, []
        for t in range(x.shape[1]):
            self.v = self.v * 0.5 + self.fc(x[:, t])
            spike = self.v.gt(0.5).float() + self.v.sigmoid() - self.v.sigmoid().detach()
            self.v = self.v * (1.0 - spike)
            spikes.append(spike)
        return sum(spikes) / len(spikes)


@case(ints(3, 4))
class FieldInteractions(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.offsets = nn.Embedding(12, 3), np.array((0, *np.cumsum([3] * 4)[:-1]), dtype=np.int64)
        self.bag = nn.EmbeddingBag(12, 3, mode="sum")

    def forward(self, x):
        x = x + x.new_tensor(self.offsets).unsqueeze(0)
        e = self.embed(x)
        row, col = zip(*itertools.combinations(range(4), 2))
        bag = self.bag(x.view(-1), torch.arange(0, x.numel(), 4))
        return (
            (e[:, list(row)] * e[:, list(col)]).sum(2),
            (e @ e.mT)[:, np.tril_indices(4)[0], np.tril_indices(4)[1]],
            bag,
        )


@case([5, 3], [3], [3])
class NeuralTuringHead(nn.Module):
    def forward(self, memory, key, shift):
        w = F.softmax(F.cosine_similarity(memory + 1e-16, key.view(key.size(0), 1, -1) + 1e-16, dim=-1), dim=1)
        out = torch.zeros(w.size())
        for b in range(w.size(0)):
            out[b] = F.conv1d(torch.cat([w[b, -1:], w[b], w[b, :1]]).view(1, 1, -1), shift[b].softmax(0).view(1, 1, -1))
        return torch.div(out**2, torch.sum(out**2, dim=1).view(-1, 1))


@case([2], [1])
class GaussianProcess(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = nn.Parameter(torch.zeros(()))

    def forward(self, x, y):
        k = torch.exp(-(x[:, None] - x[None]).pow(2).sum(-1) * self.length.exp()).clone()
        k.view(-1)[:: len(x) + 1] += 0.5
        root = torch.linalg.cholesky(k)
        return (
            0.5 * y.t() @ torch.cholesky_solve(y, root) + root.diag().log().sum() + len(x) / 2 * math.log(2 * math.pi)
        )


@case([3])
class SplineNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("grid", torch.linspace(-3, 3, 7).expand(3, -1).contiguous())
        self.weight = nn.Parameter(torch.randn(2, 3, 5))

    def forward(self, x):
        assert x.dim() == 2 and x.size(1) == 3
        x, g = x.unsqueeze(-1), self.grid
        bases = ((x >= g[:, :-1]) & (x < g[:, 1:])).to(x.dtype)
        bases = (x - g[:, :-2]) * bases[:, :, :-1] + (g[:, 2:] - x) * bases[:, :, 1:]
        return F.linear(bases.view(x.size(0), -1), self.weight.view(2, -1))


@case([4])
class Hypercomplex(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.s = nn.Parameter(torch.randn(2, 2, 2)), nn.Parameter(torch.randn(2, 3, 2))

    def forward(self, x):
        weight = sum(torch.kron(a, s) for a, s in zip(self.a, self.s))
        penalty = torch.tensor(0.0)
        for name, p in self.named_parameters():
            if "bias" not in name:
                penalty += torch.norm(p, 1)
        return F.linear(x, weight), penalty, torch.kron(x, self.a[0])


@case([6])
class MagnitudePruning(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 4)

    def forward(self, x):
        threshold = np.percentile(self.fc.weight.data.abs().cpu().numpy(), 50)
        mask = torch.from_numpy(np.where(abs(self.fc.weight.data.numpy()) < threshold, 0, 1)).float()
        wins = x.clone()
        wins[x < x.kthvalue(3, dim=1, keepdim=True)[0]] = 0
        return F.linear(wins, self.fc.weight * mask)


@case([4], ints(3))
class ConfusionCounts(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)
        self.register_buffer("matrix", torch.zeros(3, 3, dtype=torch.long))

    def forward(self, x, y):
        logits = self.fc(x)
        self.matrix += torch.bincount(3 * y + logits.argmax(1), minlength=9).reshape(3, 3)
        counts = torch.histc(y.float(), bins=3, min=0, max=2)
        return F.cross_entropy(logits, y, weight=1 / (counts + 1)), self.matrix.diag().sum() / self.matrix.sum()


@case([4, 2])
class Clustering(nn.Module):
    def forward(self, x):
        points = x.reshape(-1, 2)
        centres = points[:2].clone()
        for _ in range(2):
            nearest = torch.cdist(points, centres.detach().clone()).argmin(1)
            for k in range(2):
                chosen = torch.index_select(points, 0, torch.nonzero(nearest == k).squeeze())
                if chosen.shape[0]:
                    centres[k] = chosen.mean(dim=0)
        return centres


@case([4])
class EarlyExits(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        out, remaining = torch.zeros_like(x), torch.arange(len(x))
        for layer in self.layers:
            x = layer(x) * 2
            sure = x.softmax(1).max(1).values > 0.5
            out[remaining[sure]] = x[sure]
            x, remaining = x[~sure], remaining[~sure]
            if remaining.nelement() == 0:
                break
        return out


@case([4])
class LoggedActivations(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 3), nn.PReLU()
        self.log = {}

    def forward(self, x):
        for name, layer in self._modules.items():
            x = layer(x)
            self.log[name] = x.detach().abs().mean().item()
        return namedtuple("Output", "value scale")(x, x.new([x.size(0)]))[:]
