"""Graphs, points, rays and boxes."""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

from corpus.cases import boxes, case, edges, ints, unit


@case([4], edges)
class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x, edge_index):
        n = x.size(0)
        edge_index = edge_index[:, edge_index[0] != edge_index[1]]
        row, col = torch.cat([edge_index, torch.arange(n).unsqueeze(0).repeat(2, 1)], dim=1)
        scale = torch.zeros(n).scatter_add_(0, col, torch.ones(col.size(0))).pow_(-0.5)
        scale.masked_fill_(scale == float("inf"), 0)
        return x.new_zeros(n, 3).index_add_(0, col, (scale[row] * scale[col]).view(-1, 1) * self.fc(x)[row])


@case([4], lambda n: (torch.rand(n, n) + torch.eye(n) > 0.6).float())
class GraphAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.W, self.a = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(6, 1))

    def forward(self, x, adj):
        h = torch.mm(x, self.W)
        N = h.size()[0]
        pairs = torch.cat([h.repeat(1, N).view(N * N, -1), h.repeat(N, 1)], dim=1).view(N, -1, 6)
        e = F.leaky_relu(torch.matmul(pairs, self.a).squeeze(2))
        return F.elu(torch.spmm(F.softmax(torch.where(adj > 0, e, -9e15 * torch.ones_like(e)), dim=1), h))


@case([4], lambda n: (torch.rand(n, n) + torch.eye(n) > 0.6).float())
class SparseAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = nn.Parameter(torch.randn(1, 8))

    def forward(self, h, adj):
        N, edge = h.size()[0], adj.nonzero().t()
        e = torch.exp(-F.leaky_relu(self.a.mm(torch.cat((h[edge[0, :], :], h[edge[1, :], :]), dim=1).t()).squeeze()))
        assert not torch.isnan(e).any()
        matrix = torch.sparse_coo_tensor(edge, e, torch.Size([N, N]))
        return torch.sparse.mm(matrix, h).div(torch.sparse.mm(matrix, torch.ones(N, 1)))


@case([5, 3])
class Chebyshev(nn.Module):
    def __init__(self):
        super().__init__()
        self.laplacian, self.fc = (torch.randn(5, 5) * (torch.rand(5, 5) > 0.5)).to_sparse(), nn.Linear(9, 2)

    def forward(self, x):
        n = x.size(0)
        x0 = x.permute(1, 2, 0).contiguous().view([5, 3 * n])
        x1 = torch.sparse.mm(self.laplacian, x0)
        x = torch.stack([x0, x1, 2 * torch.mm(self.laplacian, x1) - x0])
        return self.fc(x.view([3, 5, 3, n]).permute(3, 1, 2, 0).contiguous().view([n * 5, 9]))


@case([4], lambda n: torch.randint(0, 3, (n,)).sort()[0])
class GraphReadout(nn.Module):
    def forward(self, x, batch):
        size = int(batch.max().item()) + 1
        index = batch.unsqueeze(-1).expand_as(x)
        top = x.new_zeros(size, 4).scatter_reduce_(0, index, x, "amax", include_self=False)
        return top, x.new_zeros(size, 4).scatter_add(0, index, x) / torch.bincount(batch).clamp(min=1)[:, None]


@case([4], lambda n: torch.rand(n, n))
class TopKPooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(4, 1)

    def forward(self, h, g):
        values, kept = torch.topk(self.score(h).view(-1).sigmoid(), max(1, int(0.6 * g.shape[0])))
        g = g[kept, :][:, kept]
        return g / torch.sum(g, 1), h[kept, :] * values.unsqueeze(-1), torch.diag(g.sum(1) ** -0.5)


@case([3], edges)
class Equivariant(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.Sequential(nn.Linear(1, 4), nn.SiLU(), nn.Linear(4, 1))

    def forward(self, position, edge_index):
        row, col = edge_index
        delta = position[row] - position[col]
        moved = position.new_full((position.size(0), 3), 0)
        moved.scatter_add_(0, row.unsqueeze(-1).expand(-1, 3), delta * self.edge((delta**2).sum(1, keepdim=True)))
        return position + moved


@case([8, 3])
class FarthestPoints(nn.Module):
    def forward(self, xyz):
        B, N, _ = xyz.shape
        centroids, distance = torch.zeros(B, 3, dtype=torch.long), torch.ones(B, N) * 1e10
        farthest, rows = torch.zeros(B, dtype=torch.long), torch.arange(B, dtype=torch.long)
        for i in range(3):
            centroids[:, i] = farthest
            dist = torch.sum((xyz - xyz[rows, farthest, :].view(B, 1, 3)) ** 2, -1)
            mask = dist < distance
            distance[mask] = dist[mask]
            farthest = torch.max(distance, -1)[1]
        return xyz[rows.view(B, 1).repeat(1, 3), centroids, :]


@case([8, 3])
class BallQuery(nn.Module):
    def forward(self, xyz):
        B, N, _ = xyz.shape
        group = torch.arange(N).view(1, 1, N).repeat([B, N, 1])
        group[torch.cdist(xyz, xyz) > 1.5] = N
        group = group.sort(dim=-1)[0][:, :, :3]
        first, mask = group[:, :, 0].view(B, N, 1).repeat([1, 1, 3]), group == N
        group[mask] = first[mask]
        return (
            xyz.view(B * N, -1)[(group + torch.arange(0, B).view(-1, 1, 1) * N).view(-1), :].view(B, N, 3, 3).max(2)[0]
        )


@case([3, 6])
class PointTransform(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.fc = nn.Conv1d(3, 4, 1), nn.BatchNorm1d(4), nn.Linear(4, 9)

    def forward(self, x):
        n = x.size()[0]
        identity = Variable(torch.from_numpy(np.eye(3).flatten().astype(np.float32))).view(1, 9).repeat(n, 1)
        if x.is_cuda:
            identity = identity.cuda()
        t = (self.fc(nn.MaxPool1d(x.size(-1))(F.relu(self.bn(self.conv(x)))).view(-1, 4)) + identity).view(-1, 3, 3)
        return torch.bmm(t, x), torch.norm(torch.bmm(t, t.transpose(2, 1)) - torch.eye(3)[None], dim=(1, 2))


@case([6, 3], [6, 3])
class Procrustes(nn.Module):
    def forward(self, source, target):
        rotations = []
        for h in (source - source.mean(1, True)).transpose(1, 2) @ target:
            u, _, v = torch.svd(h)
            r = v @ u.t()
            if torch.det(r) < 0:
                r = v @ torch.diag(torch.tensor([1.0, 1.0, -1.0])) @ u.t()
            rotations.append(r)
        return torch.stack(rotations)


@case([3])
class Rodrigues(nn.Module):
    def forward(self, axis):
        angle = torch.norm(axis + 1e-8, p=2, dim=1, keepdim=True)
        x, y, z = torch.split(axis / angle, 1, dim=1)
        o = torch.zeros_like(x)
        k = torch.cat([o, -z, y, z, o, -x, -y, x, o], dim=1).view(-1, 3, 3)
        pose = torch.eye(4).repeat(len(axis), 1, 1)
        pose[:, :3, :3] += angle.sin()[..., None] * k + (1 - angle.cos())[..., None] * k.bmm(k)
        pose[:, :3, 3] = torch.cross(axis, axis.roll(1, 1), dim=1)
        return torch.inverse(pose)


@case([3], [3])
class RadianceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.bands = [lambda x, f=f, p=p: p(x * f) for f in 2.0 ** torch.arange(2) for p in (torch.sin, torch.cos)]
        self.net = nn.Linear(12, 4)

    def forward(self, origins, directions):
        z = torch.linspace(0.0, 1.0, steps=5).expand([origins.shape[0], 5])
        points = (origins[..., None, :] + directions[..., None, :] * z[..., :, None]).reshape(-1, 3)
        coded = torch.cat([band(points) for band in self.bands], -1)
        raw = torch.cat([self.net(coded[i : i + 16]) for i in range(0, coded.shape[0], 16)]).view(-1, 5, 4)
        steps = torch.cat([z[..., 1:] - z[..., :-1], torch.Tensor([1e10]).expand(z[..., :1].shape)], -1)
        alpha = 1.0 - torch.exp(-F.relu(raw[..., 3]) * steps)
        weights = (
            alpha * torch.cumprod(torch.cat([torch.ones((alpha.shape[0], 1)), 1.0 - alpha + 1e-10], -1), -1)[:, :-1]
        )
        return {"rgb": torch.sum(weights[..., None] * raw[..., :3].sigmoid(), -2), "depth": (weights * z).sum(-1)}


@case(unit(5))
class InverseSampling(nn.Module):
    def forward(self, weights):
        cdf = F.pad(torch.cumsum(weights / weights.sum(-1, keepdim=True), -1), (1, 0))
        u = torch.linspace(0.1, 0.9, steps=4).expand(list(cdf.shape[:-1]) + [4]).contiguous()
        found = torch.searchsorted(cdf.detach(), u, right=True)
        pair = torch.stack([torch.max(torch.zeros_like(found), found - 1), found.clamp(max=5)], -1)
        ends = torch.gather(cdf.unsqueeze(1).expand([pair.shape[0], 4, 6]), 2, pair)
        width = ends[..., 1] - ends[..., 0]
        width[width < 1e-5] = 1
        return (u - ends[..., 0]) / width


@case(unit(3))
class HashGrid(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.volume = nn.Embedding(16, 2), nn.Parameter(torch.randn(1, 2, 3, 3, 3))

    def forward(self, x):
        if not torch.all(x <= 0.9):
            x = torch.clamp(x, max=0.9)
        cell = torch.floor(x * 8).int()
        code = torch.zeros_like(cell)[..., 0].long()
        for i, prime in enumerate([1, 2654435761, 805459861]):
            code ^= cell[..., i].long() * prime
        dense = F.grid_sample(self.volume, x.view(1, -1, 1, 1, 3), align_corners=True).view(2, -1).T
        return self.table(torch.tensor((1 << 4) - 1) & code) + dense


@case([3])
class SphereTracing(nn.Module):
    def __init__(self):
        super().__init__()
        self.radius = nn.Parameter(torch.tensor(0.3))

    def forward(self, points):
        points, live, steps = points.clone(), torch.ones(len(points), dtype=torch.bool), 0
        with torch.no_grad():
            while live.sum() > 0 and steps < 5:
                distance = points[live].norm(dim=1) - self.radius
                points[live] -= 0.6 * distance[:, None] * F.normalize(points[live])
                live[live.clone()] = distance > 0.3
                steps += 1
        return points * self.radius


@case([14, 3, 3])
class YoloLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.anchors, self.grid_size = [(1.0, 2.0), (3.0, 2.0)], 0

    def forward(self, x):
        FloatTensor = torch.cuda.FloatTensor if x.is_cuda else torch.FloatTensor
        p = x.view(x.size(0), 2, 7, 3, 3).permute(0, 1, 3, 4, 2).contiguous()
        if x.size(2) != self.grid_size:
            self.grid_size = g = x.size(2)
            self.grid_x = torch.arange(g).repeat(g, 1).view([1, 1, g, g]).type(FloatTensor)
            self.scaled = FloatTensor([(w / 2, h / 2) for w, h in self.anchors])
        found = FloatTensor(p[..., :2].shape)
        found[..., 0] = torch.sigmoid(p[..., 0]).data + self.grid_x
        found[..., 1] = torch.exp(p[..., 2].data) * self.scaled[:, 0:1].view((1, 2, 1, 1))
        return torch.cat((found.view(x.size(0), -1, 2), p[..., 4:].sigmoid().view(x.size(0), -1, 3)), -1)


@case([6, 4])
class PriorBoxes(nn.Module):
    def forward(self, offsets):
        priors = [[(j + 0.5) / 3, (i + 0.5) / 2, 0.3, 0.3] for i, j in itertools.product(range(2), range(3))]
        priors = torch.Tensor(priors).view(-1, 4).clamp_(max=1, min=0)
        out = torch.cat((priors[:, :2] + offsets[..., :2] * 0.1, priors[:, 2:] * torch.exp(offsets[..., 2:] * 0.2)), 2)
        out[..., :2] -= out[..., 2:] / 2
        out[..., 2:] += out[..., :2]
        out[..., 0::2].clamp_(0, 1)
        return out


def overlap(a, b):
    sides = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
    return sides.prod(2) / ((a[:, 2:] - a[:, :2]).prod(1)[:, None] + (b[:, 2:] - b[:, :2]).prod(1) - sides.prod(2))


@case(boxes, unit())
class SuppressionByHand(nn.Module):
    def forward(self, found, scores):
        order, keep = scores.sort(0, descending=True)[1], []
        while order.numel() > 0:
            keep.append(order[0].item())
            if order.numel() == 1:
                break
            order = order[1:][overlap(found[order[:1]], found[order[1:]])[0] <= 0.2]
        return found[torch.LongTensor(keep)]


@case(boxes, lambda n: boxes(2))
class AnchorMatching(nn.Module):
    def forward(self, anchors, truths):
        overlaps = overlap(truths, anchors)
        best_anchor = overlaps.max(1, keepdim=True)[1]
        best, which = overlaps.max(0, keepdim=True)
        which.squeeze_(0)
        best.squeeze_(0)
        best_anchor.squeeze_(1)
        best = best.index_fill(0, best_anchor, 2)
        for j in range(best_anchor.size(0)):
            which[best_anchor[j]] = j
        labels = which + 1
        labels[best < 0.3] = 0
        return F.smooth_l1_loss(anchors[labels > 0], truths[which][labels > 0], size_average=False), labels


@case([6, 3], ints(3, 6))
class NegativeMining(nn.Module):
    def forward(self, scores, labels):
        positive = labels > 1
        losses = F.cross_entropy(scores.view(-1, 3), labels.view(-1), reduce=False).view(scores.size(0), -1)
        losses[positive] = 0
        rank = losses.sort(1, descending=True)[1].sort(1)[1]
        negative = rank < torch.clamp(positive.long().sum(1, keepdim=True), max=5).expand_as(rank)
        chosen = scores[(positive + negative).unsqueeze(2).expand_as(scores).gt(0)].view(-1, 3)
        return F.cross_entropy(
            chosen, labels[(positive + negative).gt(0)], size_average=False
        ) / positive.data.sum().clamp(1)


@case([2, 5, 5])
class HeatmapPeaks(nn.Module):
    def forward(self, heat):
        n = heat.size(0)
        heat = torch.clamp(heat.clone().sigmoid_(), min=1e-4, max=1 - 1e-4)
        scores, at = torch.topk((heat * (F.max_pool2d(heat, 3, 1, 1) == heat).float()).view(n, -1), 2)
        peaks = torch.stack([(at / 25).int().float(), (at % 25 / 5).int().float(), (at % 5).float(), scores], 2)
        return peaks[scores > 0.8]


@case([2, 8, 8], lambda n: boxes(2) / 2)
class CroppedRegions(nn.Module):
    def forward(self, features, regions):
        out = []
        for region in regions.data.long():
            x1, y1, x2, y2 = region
            out.append(F.adaptive_max_pool2d(features[..., y1 : y2 + 1, x1 : x2 + 1], 2))
        return torch.cat(out, 0)


@case(boxes)
class PyramidLevels(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 2) for _ in range(3))

    def forward(self, regions):
        level = torch.log2((regions[:, 2:] - regions[:, :2]).prod(1).sqrt()).round().clamp(1, 3).int()
        pooled, order = [], []
        for i, head in enumerate(self.heads, 1):
            if not (level == i).any():
                continue
            index = torch.nonzero(level == i)[:, 0]
            order.append(index.data)
            pooled.append(head(regions[index.data, :]))
        return torch.cat(pooled, dim=0)[torch.sort(torch.cat(order, dim=0))[1], :]


@case(unit(4, 3))
class Voxels(nn.Module):
    def forward(self, points):
        cells = (points.view(-1, 3) * 2).long()
        unique, inverse, counts = torch.unique(cells, return_inverse=True, return_counts=True, dim=0)
        means = torch.zeros(len(unique), 3).index_add(0, inverse, points.view(-1, 3)) / counts[:, None]
        grid = torch.zeros(2, 2, 2, 3)
        grid[unique[:, 0], unique[:, 1], unique[:, 2]] = means
        return grid
