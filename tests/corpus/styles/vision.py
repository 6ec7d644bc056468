"""Blocks of image models."""

import itertools
import math
from collections import OrderedDict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Function, Variable

from corpus.cases import case, flags, unit


@case([4, 6, 6])
class ShuffleUnit(nn.Module):
    def __init__(self):
        super().__init__()
        layers = OrderedDict(conv=nn.Conv2d(4, 4, 3, 2, 1, groups=2), bn=nn.BatchNorm2d(4), act=nn.ReLU6(True))
        self.body, self.fc = nn.Sequential(layers), nn.Linear(8, 3)

    def forward(self, x):
        out = torch.cat((F.avg_pool2d(x, 3, 2, 1), self.body(x)), 1)
        n, c, h, w = out.data.size()
        out = torch.transpose(out.view(n, 2, int(c / 2), h, w), 1, 2).contiguous().view(n, -1, h, w)
        return self.fc(F.avg_pool2d(out, out.data.size()[-2:]).squeeze())


@case([2, 4, 4])
class PyramidShortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 5, 3, padding=1)

    def forward(self, x):
        out = self.conv(x)
        padding = Variable(torch.FloatTensor(out.size()[0], out.size()[1] - x.size()[1], 4, 4).fill_(0))
        out += torch.cat((x, padding), 1)
        return out


@case([2, 7, 7])
class SamePadding(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 4, 2)

    def forward(self, x):
        pad = [max((math.ceil(n / 2) - 1) * 2 + 4 - n, 0) for n in x.size()[-2:]]
        x = nn.ZeroPad2d((pad[1] // 2, pad[1] - pad[1] // 2, pad[0] // 2, pad[0] - pad[0] // 2))(x)
        return nn.Softmax(dim=1)(nn.AdaptiveMaxPool2d((3, 2))(self.conv(x)))


@case([6, 4])
class CapsuleRouting(nn.Module):
    def __init__(self):
        super().__init__()
        self.W = nn.Parameter(torch.randn(1, 6, 3, 5, 4) * 0.3)

    def forward(self, x):
        n = x.size(0)
        votes = torch.matmul(torch.cat([self.W] * n, dim=0), torch.stack([x] * 3, dim=2).unsqueeze(4))
        b = Variable(torch.zeros(1, 6, 3, 1))
        for _ in range(2):
            s = (torch.cat([F.softmax(b)] * n, dim=0).unsqueeze(4) * votes).sum(dim=1, keepdim=True)
            v = s * s.norm(dim=3, keepdim=True) / (1 + (s**2).sum(3, keepdim=True))
            b = b + (votes.transpose(3, 4) @ torch.cat([v] * 6, dim=1)).squeeze(4).mean(dim=0, keepdim=True)
        best = v.squeeze(1).norm(dim=2).max(dim=1)[1]
        return v, Variable(torch.sparse.torch.eye(3)).index_select(dim=0, index=best.squeeze(1).data)


@case([2, 5, 5])
class CoordinateChannels(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 2, 1)

    def forward(self, x):
        n, _, h, w = x.shape
        rows, columns = np.meshgrid(np.linspace(-1, 1, h), np.linspace(-1, 1, w))
        grid = torch.from_numpy(np.tile(np.stack([rows, columns])[None], (n, 1, 1, 1))).float()
        return self.conv(torch.cat([x, grid], 1))


@case([2, 5, 5], [2, 5, 5])
class FlowWarp(nn.Module):
    def forward(self, x, flow):
        B, _, H, W = x.size()
        xx = torch.arange(0, W).view(1, -1).repeat(H, 1).view(1, 1, H, W).repeat(B, 1, 1, 1)
        grid = Variable(torch.cat((xx, xx.transpose(2, 3)), 1).float()) + flow
        grid[:, 0, :, :] = 2.0 * grid[:, 0, :, :].clone() / max(W - 1, 1) - 1.0
        grid[:, 1, :, :] = 2.0 * grid[:, 1, :, :].clone() / max(H - 1, 1) - 1.0
        mask = F.grid_sample(Variable(torch.ones(x.size())), grid.permute(0, 2, 3, 1))
        mask[mask < 0.999] = 0
        mask[mask > 0] = 1
        return F.grid_sample(x, grid.permute(0, 2, 3, 1)) * mask


@case([1, 6, 6])
class SpatialTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc = nn.Linear(36, 6)

    def forward(self, x):
        return F.grid_sample(x, F.affine_grid(self.loc(x.view(-1, 36)).view(-1, 2, 3), x.size()), padding_mode="border")


@case([2, 3, 6], [2, 3, 6])
class CostVolume(nn.Module):
    def forward(self, left, right):
        cost = Variable(torch.FloatTensor(left.size()[0], 4, 3, left.size()[2], left.size()[3]).zero_())
        for i in range(3):
            cost[:, :2, i, :, i:] = left[:, :, :, i:]
            cost[:, 2:, i, :, i:] = right[:, :, :, :-i] if i > 0 else right
        cost = F.upsample(cost.contiguous(), [6, 6, 12], mode="trilinear").mean(1)
        return torch.sum(F.softmax(cost, 1) * torch.Tensor(np.reshape(np.array(range(6)), [1, 6, 1, 1])), 1)


@case([4, 4, 6])
class ShiftedWindows(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.table = nn.Linear(6, 18), nn.Parameter(torch.randn(9))
        self.register_buffer("index", torch.randint(9, (4, 4)))

    def forward(self, x):
        B, H, W, C = x.shape
        regions = torch.zeros((1, H, W, 1))
        for count, (h, w) in enumerate(itertools.product((slice(0, -1), slice(-1, None)), repeat=2)):
            regions[:, h, w, :] = count
        regions = regions.view(1, 2, 2, 2, 2).permute(0, 1, 3, 2, 4).reshape(4, 4)
        x = torch.roll(x, (-1, -1), (1, 2)).view(B, 2, 2, 2, 2, C).permute(0, 1, 3, 2, 4, 5).reshape(-1, 4, C)
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT + self.table[self.index]).view(x.shape[0] // 4, 4, 4, 4)
        x = scores.masked_fill(regions[:, None] != regions[..., None], -100.0).view(-1, 4, 4).softmax(-1) @ v
        return x.view(int(x.shape[0] / (H * W / 2 / 2)), H, W, -1)


@case([2, 6, 6], flags(1, 6, 6))
class PartialConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.ones, self.last_size = nn.Conv2d(2, 3, 3), torch.ones(1, 1, 3, 3), (None,) * 4

    def forward(self, x, mask):
        if mask is not None or self.last_size != tuple(x.shape):
            self.last_size = tuple(x.shape)
            with torch.no_grad():
                self.update = F.conv2d(mask, self.ones.to(x))
                self.ratio = 9 / (self.update + 1e-8) * self.update.clamp(0, 1)
        return self.conv(x * mask) * self.ratio, self.update


class Binarize(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = x.new(x.size())
        out[x >= 0] = 1
        out[x < 0] = -1
        return out

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad = grad.clone()
        grad[x.ge(1)] = 0
        grad[x.le(-1)] = 0
        return grad


@case([6])
class BinaryLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 6))

    def forward(self, x):
        if not hasattr(self.weight, "org"):
            self.weight.org = self.weight.data.clone()
        self.weight.data = self.weight.org.sign()
        return F.linear(Binarize.apply(x), self.weight)


@case([6])
class RangeQuantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 3)

    def forward(self, x):
        low, high = float(x.min()), float(x.max())
        scale = max((high - low) / 15, 1e-8)
        bits = math.ceil(math.log2(self.fc.weight.abs().max().item() + 1e-12))
        weight = torch.floor(self.fc.weight / math.pow(2.0, bits - 4) + 0.5) * 2.0 ** (bits - 4)
        return F.linear(x + (((x - low) / scale).round() * scale + low - x).detach(), weight, self.fc.bias)


@case([3, 4, 4])
class Renormalisation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.steps += 1
            factor = 1.0 / float(self.steps)
            self.mean = factor * x.mean([0, 2, 3]).data + (1 - factor) * self.mean
        limit = (2 / 35 * self.steps + 25 / 35).clamp_(1.0, 3.0)
        return (x - self.mean[None, :, None, None]).clamp_(-limit, limit)


@case([3, 6, 6])
class DropBlock(nn.Module):
    def forward(self, x):
        mask = (torch.rand(x.shape[0], *x.shape[2:]) < 0.02).float()
        mask = 1 - F.max_pool2d(mask[:, None], 3, 1, 1)
        keep = x.new_empty((x.shape[0],) + (1,) * (x.ndim - 1)).bernoulli_(0.9)
        return x * mask * mask.numel() / mask.sum() * keep.div_(0.9)


@case([2, 8, 8])
class FourierLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.rand(2, 3, 2, 2, dtype=torch.cfloat))

    def forward(self, x):
        spectrum = torch.fft.rfft2(x)
        out = torch.zeros(x.shape[0], 3, x.size(-2), x.size(-1) // 2 + 1, dtype=torch.cfloat)
        out[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, :2, :2], self.weights)
        out[:, :, -2:, :2] = torch.einsum("bixy,ioxy->boxy", spectrum[:, :, -2:, :2], self.weights.conj())
        return torch.fft.irfft2(out, s=(x.size(-2), x.size(-1)))


@case([2, 8, 8])
class UnpoolingAndPyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=2, dilation=2, padding_mode="circular")

    def forward(self, x):
        pooled, where = F.max_pool2d(x, 2, 2, return_indices=True)
        x = F.max_unpool2d(self.conv(pooled), where, 2, 2, output_size=x.size())
        levels = [F.interpolate(F.adaptive_avg_pool2d(x, s), x.shape[2:], mode="bicubic") for s in (1, 3)]
        return F.pixel_shuffle(torch.cat(levels, 1), 2), F.local_response_norm(x, 2), F.lp_pool2d(x + 3, 2, 2)


@case([4, 4, 4])
class Involution(nn.Module):
    def __init__(self):
        super().__init__()
        self.span = nn.Conv2d(4, 9, 1)

    def forward(self, x):
        b, c, h, w = x.shape
        patches = F.unfold(x, 3, padding=1).view(b, c, 9, h, w) * self.span(x).unsqueeze(1)
        return F.fold(patches.view(b, c * 9, -1), (h, w), 3, padding=1)


@case([4, 4, 2, 2])
class TemporalShift(nn.Module):
    def forward(self, x):
        out = torch.zeros_like(x)
        out[:, :-1, :1] = x[:, 1:, :1]
        out[:, 1:, 1:2] = x[:, :-1, 1:2]
        out[:, :, 2:] = x[:, :, 2:]
        return F.max_pool3d(out.transpose(1, 2), (3, 1, 1), (2, 1, 1), (1, 0, 0), ceil_mode=True)


@case(unit(3, 4, 4))
class HueFromColour(nn.Module):
    def forward(self, image):
        hue = torch.Tensor(image.shape[0], image.shape[2], image.shape[3]).to(image.device)
        top, span = image.max(1)[0], image.max(1)[0] - image.min(1)[0] + 1e-7
        for c in range(3):
            here = image[:, c] == top
            hue[here] = (2.0 * c + ((image[:, (c + 1) % 3] - image[:, (c + 2) % 3]) / span)[here]) % 6
        return hue / 6, image[:, [2, 1, 0]]


@case([3, 4, 4])
class NormalisingInPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 1)

    def forward(self, x):
        x = x.clone()
        for channel, mean, std in zip(x.transpose(0, 1).unbind(0), (0.4, 0.5, 0.6), (0.2, 0.3, 0.2)):
            channel.data.sub_(mean).div_(std)
        mean = torch.tensor([1, 2, 3]).type(x.type()).view(1, -1, 1, 1)
        return self.conv(x - mean).type(torch.FloatTensor)


@case([3, 4, 4])
class SearchedCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.ops = nn.ModuleList([nn.Identity(), nn.AvgPool2d(3, 1, 1, count_include_pad=False), nn.Conv2d(3, 3, 1)])
        self.alphas = Variable(torch.randn(2, 3), requires_grad=True)

    def forward(self, x):
        weights = F.softmax(self.alphas, dim=-1)
        x = sum(w * op(x) for w, op in zip(weights[0], self.ops))
        best = weights[1].argmax().item()
        return sum(weights[1][i] * op(x) if i == best else weights[1][i] for i, op in enumerate(self.ops))


@case([6, 4], unit(6))
class MaskedPatches(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.fc = nn.Parameter(torch.randn(1, 1, 4)), nn.Linear(4, 4)

    def forward(self, x, noise):
        N, L, width = x.shape
        order = torch.argsort(noise, dim=1)
        kept = self.fc(x[torch.arange(N)[:, None], order[:, : int(L * 0.5)]])
        full = torch.cat([kept, self.token.repeat(N, L - kept.shape[1], 1)], dim=1)
        return torch.gather(full, 1, order.argsort(1).unsqueeze(-1).repeat(1, 1, width))


@case([3, 4, 4])
class CheckpointedDense(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.conv = nn.InstanceNorm2d(3, affine=True, track_running_stats=True), nn.Conv2d(3, 2, 1)

    def forward(self, x):
        from torch.utils.checkpoint import checkpoint

        x = self.norm(x)
        grown = (
            checkpoint(lambda y: self.conv(y.relu()), x, use_reentrant=True) if x.requires_grad else self.conv(x.relu())
        )
        return torch.cat([x, grown], 1)


@case([3, 4, 4])
class ClassActivation(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 1), nn.Linear(4, 3)

    def forward(self, x):
        features = self.conv(x)
        logits = self.fc(features.mean((2, 3)))
        cam = (features * self.fc.weight[logits.argmax(1)][..., None, None]).sum(1).detach().cpu().numpy()
        cam = np.maximum(cam, 0)
        cam = cam - np.min(cam)
        return logits, torch.FloatTensor(cam / (np.max(cam) + 1e-6))
