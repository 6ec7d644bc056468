"""GANs, flows, autoencoders and diffusion."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from torch.autograd import Variable

from corpus.cases import case, ints, unit


@case([3, 4, 4])
class SpectralNormByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Conv2d(3, 4, 3)
        w = self.module.weight
        del self.module._parameters["weight"]
        self.module.register_parameter("weight_u", nn.Parameter(w.data.new(4).normal_(0, 1), requires_grad=False))
        self.module.register_parameter("weight_bar", nn.Parameter(w.data))

    def forward(self, x):
        u, w = self.module.weight_u, self.module.weight_bar
        v = F.normalize(torch.mv(torch.t(w.view(4, -1).data), u.data), dim=0)
        u.data = F.normalize(torch.mv(w.view(4, -1).data, v), dim=0)
        self.module.weight = w / u.dot(w.view(4, -1).mv(v)).expand_as(w)
        return self.module.forward(x)


@case([3, 6, 6])
class NormalisedWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.utils.spectral_norm(nn.Conv2d(3, 4, 3))
        self.b = nn.utils.weight_norm(nn.ConvTranspose2d(4, 2, 4, 2, 1))
        self.c = nn.utils.parametrizations.orthogonal(nn.Linear(8, 8))

    def forward(self, x):
        return self.c(self.b(F.leaky_relu(self.a(x), 0.2, True)))


@case([1, 3, 3])
class GanTarget(nn.Module):
    def __init__(self):
        super().__init__()
        self.real_label_var, self.Tensor = None, torch.FloatTensor

    def forward(self, x):
        if self.real_label_var is None or self.real_label_var.numel() != x.numel():
            self.real_label_var = Variable(self.Tensor(x.size()).fill_(1.0), requires_grad=False)
        return F.mse_loss(x, self.real_label_var)


@case([5], [5], unit(1))
class GradientPenalty(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, real, fake, alpha):
        mixed = Variable(alpha * real.data + (1 - alpha) * fake.data, requires_grad=True)
        score = self.critic(mixed)
        ones = Variable(torch.Tensor(real.shape[0], 1).fill_(1.0), requires_grad=False)
        slope = torch.autograd.grad(score, mixed, ones, create_graph=True, retain_graph=True, only_inputs=True)[0]
        return ((slope.view(slope.size(0), -1).norm(2, dim=1) - 1) ** 2).mean()


@case([3, 4, 4], [5])
class ModulatedConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.style = nn.Parameter(torch.randn(1, 2, 3, 3, 3)), nn.Linear(5, 3)

    def forward(self, x, style):
        batch, channels, height, width = x.shape
        weight = self.weight * self.style(style).view(batch, 1, channels, 1, 1)
        weight = weight * torch.rsqrt(weight.pow(2).sum([2, 3, 4]) + 1e-8).view(batch, 2, 1, 1, 1)
        out = F.conv2d(x.view(1, batch * channels, height, width), weight.view(-1, 3, 3, 3), padding=1, groups=batch)
        return out.view(batch, 2, height, width)


@case([4, 3, 3])
class MinibatchDeviation(nn.Module):
    def forward(self, x):
        batch, channel, height, width = x.shape
        group = min(batch, 4)
        spread = torch.sqrt(x.view(group, -1, 1, channel, height, width).var(0, unbiased=False) + 1e-8)
        return torch.cat([x, spread.mean([2, 3, 4], keepdims=True).squeeze(2).repeat(group, 1, height, width)], 1)


@case([3, 4, 4], [6])
class AssignedInstanceNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = self.bias = None
        self.register_buffer("running_mean", torch.zeros(3))
        self.register_buffer("running_var", torch.ones(3))

    def forward(self, x, style):
        b, c = x.size(0), x.size(1)
        self.weight, self.bias = style[:, :3].contiguous().view(-1), style[:, 3:].contiguous().view(-1)
        stats = self.running_mean.repeat(b), self.running_var.repeat(b)
        out = F.batch_norm(x.contiguous().view(1, b * c, *x.size()[2:]), *stats, self.weight, self.bias, True)
        return out.view(b, c, *x.size()[2:])


@case([3, 4, 4])
class ActNormAndMixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc, self.scale = nn.Parameter(torch.zeros(1, 3, 1, 1)), nn.Parameter(torch.ones(1, 3, 1, 1))
        self.w = nn.Parameter(torch.linalg.qr(torch.randn(3, 3))[0].contiguous()[..., None, None])
        self.register_buffer("initialized", torch.tensor(0, dtype=torch.uint8))

    def forward(self, x):
        if self.initialized.item() == 0:
            with torch.no_grad():
                flat = x.permute(1, 0, 2, 3).contiguous().view(3, -1)
                self.loc.data.copy_(-flat.mean(1).view(1, 3, 1, 1))
                self.scale.data.copy_(1 / (flat.std(1).view(1, 3, 1, 1) + 1e-6))
            self.initialized.fill_(1)
        logdet = 16 * (self.scale.abs().log().sum() + torch.slogdet(self.w.squeeze().double())[1].float())
        return F.conv2d(self.scale * (x + self.loc), self.w), logdet


@case([4])
class AutoregressiveInverse(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 8)
        self.register_buffer("mask", torch.ones(4, 4).tril(-1).repeat(2, 1))

    def forward(self, z):
        self.linear.weight.data *= self.mask
        x = torch.zeros_like(z)
        for i in range(z.shape[1]):
            m, a = self.linear(x.clone()).chunk(2, 1)
            x[:, i] = z[:, i] * torch.exp(a[:, i]) + m[:, i]
        return x, -a.sum(-1, keepdim=True)


@case([3])
class PlanarFlow(nn.Module):
    def __init__(self):
        super().__init__()
        self.u, self.w = nn.Parameter(torch.randn(1, 3)), nn.Parameter(torch.randn(1, 3))
        self.u.data = -2 * self.w.data / self.w.data.norm() ** 2

    def forward(self, z):
        if torch.mm(self.u, self.w.T) < -1:
            wtu = torch.mm(self.u, self.w.T)
            self.u.data = self.u + (-1 + torch.log(1 + torch.exp(wtu)) - wtu) * self.w / torch.norm(self.w) ** 2
        return z + self.u * torch.tanh(torch.mm(z, self.w.T))


@case([3], [3, 4])
class LinearSpline(nn.Module):
    def forward(self, x, heights):
        inside = (x >= -1) & (x <= 1)
        out = torch.zeros_like(x)
        out[~inside] = x[~inside]
        if torch.any(inside):
            t, cdf = (x[inside] + 1) / 2, F.pad(heights[inside, :].softmax(-1).cumsum(-1), (1, 0))
            if torch.min(t) < 0 or torch.max(t) > 1:
                raise ValueError("outside the domain")
            cdf[..., -1] = 1.0
            at = torch.floor(t * 4).long().clamp(max=3)[..., None]
            low, high = cdf.gather(-1, at)[..., 0], cdf.gather(-1, at + 1)[..., 0]
            out[inside] = low + (high - low) * (t * 4 - at[..., 0])
        return out


@case([3])
class ContinuousFlow(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 5), nn.Softplus(), nn.Linear(5, 3))
        self.register_buffer("evaluations", torch.tensor(0.0))

    def forward(self, z):
        self.evaluations += 1
        with torch.set_grad_enabled(True):
            z.requires_grad_(True)
            dz, trace = self.net(z), 0.0
            for i in range(z.shape[1]):
                trace += torch.autograd.grad(dz[:, i].sum(), z, create_graph=True)[0].contiguous()[:, i]
        return dz, -trace.view(-1, 1)


@case([4, 2, 2])
class QuantiserWithAverages(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(6, 4)
        self.register_buffer("sizes", torch.ones(6))
        self.sums = nn.Parameter(torch.randn(6, 4))

    def forward(self, x):
        flat = x.permute(0, 2, 3, 1).contiguous().view(-1, 4)
        nearest = torch.argmin(torch.cdist(flat, self.embedding.weight), dim=1).unsqueeze(1)
        hot = torch.zeros(nearest.shape[0], 6, device=x.device).scatter_(1, nearest, 1)
        quantized = hot @ self.embedding.weight
        if self.training:
            self.sizes = self.sizes * 0.9 + 0.1 * torch.sum(hot, 0)
            self.sums.data.mul_(0.9).add_(0.1, hot.t() @ flat.data)
            self.embedding.weight.data.copy_(self.sums.data / self.sizes.unsqueeze(1))
        return flat + (quantized - flat).detach(), torch.exp(-torch.sum(hot.mean(0) * torch.log(hot.mean(0) + 1e-10)))


@case([6])
class Reparameterised(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 4), nn.Linear(2, 6)

    def forward(self, x):
        mu, logvar = self.encode(x).chunk(2, 1)
        std = logvar.mul(0.5).exp_()
        eps = Variable(torch.FloatTensor(std.size()).normal_())
        kld = mu.pow(2).add_(logvar.exp()).mul_(-1).add_(1).add_(logvar)
        return F.sigmoid(self.decode(eps.mul(std).add_(mu))), torch.sum(kld).mul_(-0.5)


@case([2, 4, 4], ints(10), [2, 4, 4])
class Diffusion(nn.Module):
    def __init__(self):
        super().__init__()
        self.alphas = np.cumprod(1 - np.linspace(1e-4, 0.2, 10))
        self.time, self.conv, self.norm = nn.Linear(8, 2), nn.Conv2d(2, 2, 3, padding=1), nn.GroupNorm(1, 2)

    def extract(self, array, t, shape):
        found = torch.from_numpy(array).to(device=t.device)[t].float()
        while len(found.shape) < len(shape):
            found = found[..., None]
        return found.expand(shape)

    def forward(self, x, t, noise):
        x = self.extract(np.sqrt(self.alphas), t, x.shape) * x + self.extract(1 - self.alphas, t, x.shape) * noise
        angles = t[:, None].float() * torch.exp(-math.log(100) * torch.arange(4) / 4)[None]
        h = self.conv(F.silu(self.norm(x))) + self.time(torch.cat([angles.cos(), angles.sin()], -1))[:, :, None, None]
        s = torch.quantile(h.flatten(1).abs(), 0.9, dim=-1).clamp_(min=1.0).view(-1, *((1,) * (x.ndim - 1)))
        return h.clamp(-s, s) / s


@case([4], ints(5))
class SchedulerStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.sigmas, self.steps = torch.linspace(2, 0.1, 6), torch.arange(5).flip(0)

    def forward(self, x, t):
        index = (self.steps == t[0]).nonzero().item()
        sigma, following = self.sigmas[index], self.sigmas[index + 1]
        return x + x.tanh() * (following - sigma) if t[0] > 0 else x / (sigma**2 + 1) ** 0.5


@case([3, 4, 4], [3, 4, 4])
class WhiteningTransfer(nn.Module):
    def forward(self, content, style):
        out = []
        for c, s in zip(content, style):
            c = c.view(3, -1) - c.view(3, -1).mean(1, keepdim=True)
            _, e, v = torch.svd(c @ c.t() / 15 + torch.eye(3), some=False)
            k = 3
            for i in range(3):
                if e[i] < 1e-5:
                    k = i
                    break
            out.append(v[:, :k] @ torch.diag(e[:k].pow(-0.5)) @ v[:, :k].t() @ c + s.mean())
        return torch.stack(out)


@case([3, 4, 4])
class HookedFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(inplace=True), nn.Conv2d(4, 2, 3))

    def forward(self, x):
        features = []
        handles = [m.register_forward_hook(lambda m, i, o: features.append(o)) for m in self.net[::2]]
        self.net(x)
        for handle in handles:
            handle.remove()
        return [f.flatten(2).bmm(f.flatten(2).transpose(1, 2)).div(np.prod(f.shape[1:])) for f in features]


@case([4])
class ProgressiveGrowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))
        self.register_buffer("depth", torch.tensor(1.5))

    def forward(self, z):
        x = (z / torch.sqrt(torch.mean(z**2, dim=1, keepdim=True) + 1e-8))[..., None, None]
        for block in self.blocks[: int(self.depth.ceil())]:
            x = block(F.upsample(x, scale_factor=2))
        return x * (self.depth.item() % 1)


@case([6], [2])
class MixtureDensity(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 15)

    def forward(self, x, y):
        pi, mu, sigma = self.head(x).split([3, 6, 6], 1)
        parts = D.Independent(D.Normal(mu.view(-1, 3, 2), F.elu(sigma).view(-1, 3, 2) + 1.1), 1)
        return -D.MixtureSameFamily(D.Categorical(logits=pi), parts).log_prob(y).mean()


@case([3], [3, 3])
class GaussianDivergence(nn.Module):
    def forward(self, mean, root):
        q = D.MultivariateNormal(mean, root @ root.transpose(1, 2) + torch.eye(3))
        return D.kl_divergence(q, D.MultivariateNormal(torch.zeros(3), torch.eye(3))), q.entropy()


@case([3, 6, 6], ints(4))
class MixedUp(nn.Module):
    def forward(self, x, y):
        index = torch.randperm(x.size(0))
        lam = D.Beta(1.0, 1.0).sample().item()
        return lam * x + (1 - lam) * x[index, :], y[index]
