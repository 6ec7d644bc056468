"""Losses."""

import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

from corpus.cases import case, flags, ints, unit


@case([5], ints(5))
class FocalOneHot(nn.Module):
    def forward(self, x, target):
        mask = Variable(x.data.new(x.size(0), x.size(1)).fill_(0))
        mask.scatter_(1, target.view(-1, 1).data, 1.0)
        alpha = Variable(torch.ones(5, 1))[target.data.view(-1)]
        p = (F.softmax(x) * mask).sum(1).view(-1, 1)
        return (-alpha * torch.pow(1 - p, 2) * p.log()).mean()


@case([5], ints(5))
class FocalCachedAlpha(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = torch.DoubleTensor([0.1, 0.2, 0.3, 0.2, 0.2])

    def forward(self, x, target):
        logpt = F.log_softmax(x, 1).gather(1, target.view(-1, 1)).view(-1)
        pt = Variable(logpt.data.exp())
        if self.alpha.type() != x.data.type():
            self.alpha = self.alpha.type_as(x.data)
        return (-((1 - pt) ** 2) * logpt * Variable(self.alpha.gather(0, target.data))).sum()


@case([6], ints(6))
class LabelSmoothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.true_dist = None

    def forward(self, x, target):
        dist = x.data.clone()
        dist.fill_(0.025)
        dist.scatter_(1, target.data.unsqueeze(1), 0.9)
        dist[:, 0] = 0
        mask = torch.nonzero(target.data == 0)
        if mask.dim() > 0:
            dist.index_fill_(0, mask.squeeze(), 0.0)
        self.true_dist = dist
        return F.kl_div(x.log_softmax(1), Variable(dist, requires_grad=False), size_average=False)


@case([6], ints(2))
class HardTriplet(nn.Module):
    def forward(self, x, targets):
        n = x.size(0)
        dist = torch.pow(x, 2).sum(dim=1, keepdim=True).expand(n, n)
        dist = dist + dist.t()
        dist.addmm_(x, x.t(), beta=1, alpha=-2)
        dist = dist.clamp(min=1e-2).sqrt()
        mask = targets.expand(n, n).eq(targets.expand(n, n).t())
        ap = torch.cat([dist[i][mask[i]].max().unsqueeze(0) for i in range(n)])
        an = (dist + 1e3 * mask).min(1)[0]
        y = an.data.new().resize_as_(an.data).fill_(1)
        return F.margin_ranking_loss(an, ap, Variable(y), margin=0.3)


@case([6], ints(3))
class CenterLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.centers = nn.Parameter(torch.randn(3, 6))

    def forward(self, x, labels):
        n = x.size(0)
        d = x.pow(2).sum(1, True).expand(n, 3) + self.centers.pow(2).sum(1, True).expand(3, n).t()
        d.addmm_(1, -2, x, self.centers.t())
        mask = labels.unsqueeze(1).expand(n, 3).eq(torch.arange(3).long().expand(n, 3))
        return torch.cat([d[i][mask[i]].clamp(min=1e-12, max=1e12) for i in range(n)]).mean()


@case([3, 3], ints(3, 3))
class LovaszHinge(nn.Module):
    def forward(self, logits, labels):
        logits, labels = logits[:, 0].reshape(-1), labels.view(-1)
        logits, labels = logits[labels != 2], labels[labels != 2]
        if len(labels) == 0:
            return logits.sum() * 0.0
        errors, perm = torch.sort(1.0 - logits * Variable(2.0 * labels.float() - 1.0), dim=0, descending=True)
        gt = labels[perm.data]
        p = len(gt)
        jaccard = 1.0 - (gt.sum() - gt.float().cumsum(0)) / (gt.sum() + (1 - gt).float().cumsum(0))
        if p > 1:
            jaccard[1:p] = jaccard[1:p] - jaccard[0:-1]
        return torch.dot(F.relu(errors), Variable(jaccard))


@case([3, 4, 4], ints(3, 4, 4))
class OnlineHardMining(nn.Module):
    def forward(self, x, target):
        loss, _ = torch.sort(F.cross_entropy(x, target, reduction="none").view(-1), descending=True)
        least = target.numel() // 4
        loss = loss[loss > 1.5] if loss[least] > 1.5 else loss[:least]
        return torch.mean(loss)


@case([3, 4, 4], ints(3, 4, 4))
class DicePerClass(nn.Module):
    def forward(self, x, target):
        total, count = 0, 0
        for c in range(x.shape[1]):
            truth = (target == c).float()
            if truth.sum() == 0:
                continue
            p = x.softmax(1)[:, c]
            total += 1 - 2 * (p * truth).sum() / (p.sum() + truth.sum())
            count += 1
        return total / count


@case([6], flags(6))
class GradientHarmonizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.edges = [float(x) / 4 for x in range(5)]

    def forward(self, pred, target):
        weights = torch.zeros_like(pred)
        g = torch.abs(pred.sigmoid().detach() - target)
        tot, n = max((target >= 0).float().sum().item(), 1.0), 0
        for i in range(4):
            inds = (g >= self.edges[i]) & (g < self.edges[i + 1])
            num_in_bin = inds.sum().item()
            if num_in_bin > 0:
                weights[inds] = tot / num_in_bin
                n += 1
        if n > 0:
            weights = weights / n
        return F.binary_cross_entropy_with_logits(pred, target, weights, reduction="sum") / tot


@case([6], [6])
class NtXent(nn.Module):
    def forward(self, a, b):
        n = a.shape[0]
        z = F.normalize(torch.cat([a, b]), dim=1)
        sim = z @ z.T / 0.5
        positives = torch.cat([torch.diag(sim, n), torch.diag(sim, -n)]).reshape(2 * n, 1)
        mask = torch.from_numpy(1 - np.eye(2 * n) - np.eye(2 * n, k=n) - np.eye(2 * n, k=-n)).type(torch.bool)
        logits = torch.cat((positives, sim[mask].view(2 * n, -1)), dim=1)
        return F.cross_entropy(logits, torch.zeros(2 * n).long())


@case([2, 5], ints(2))
class SupervisedContrast(nn.Module):
    def forward(self, features, labels):
        n = features.shape[0]
        mask = torch.eq(labels.view(-1, 1), labels.view(-1, 1).T).float().repeat(2, 2)
        z = torch.cat(torch.unbind(features, dim=1), dim=0)
        logits = z @ z.T
        logits = logits - logits.max(1, keepdim=True)[0].detach()
        keep = torch.scatter(torch.ones_like(mask), 1, torch.arange(n * 2).view(-1, 1), 0)
        log_prob = logits - torch.log((logits.exp() * keep).sum(1, keepdim=True))
        return -((mask * keep * log_prob).sum(1) / (mask * keep).sum(1)).view(2, n).mean()


@case([6], ints(4))
class ArcMargin(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 6))

    def forward(self, x, label):
        self.weight.data = F.normalize(self.weight.data)
        cosine = F.linear(F.normalize(x), self.weight)
        index = torch.where(label != 0)[0]
        hot = torch.zeros(index.size()[0], cosine.size()[1], device=cosine.device)
        hot.scatter_(1, label[index, None], 0.3)
        cosine.acos_()
        cosine[index] += hot
        return cosine.cos_().mul_(8)


@case([6], ints(4))
class AnnealedSphere(nn.Module):
    def __init__(self):
        super().__init__()
        self.it, self.lamb = 0, 1500.0

    def forward(self, x, target):
        self.it += 1
        index = x.data * 0.0
        index.scatter_(1, target.data.view(-1, 1), 1)
        index = Variable(index.byte()).bool()
        self.lamb = max(5.0, 1500.0 / (1 + 0.1 * self.it))
        out = x * 1.0
        out[index] -= x.cos()[index] * 100 / (1 + self.lamb)
        return F.cross_entropy(out, target)


@case(unit(2, 8, 8), unit(2, 8, 8))
class Ssim(nn.Module):
    def __init__(self):
        super().__init__()
        self.channel, self.window = 1, self.make(1)

    def make(self, channel):
        g = torch.Tensor([math.exp(-((x - 1) ** 2) / 4.5) for x in range(3)]).unsqueeze(1)
        return Variable((g.mm(g.t()) / g.sum() ** 2).expand(channel, 1, 3, 3).contiguous())

    def forward(self, a, b):
        channel = a.size(1)
        if channel != self.channel or self.window.data.type() != a.data.type():
            self.window, self.channel = self.make(channel).type_as(a), channel
        top = 255 if torch.max(a) > 128 else 1
        u, v = (F.conv2d(x, self.window, padding=1, groups=channel) for x in (a, b))
        return ((2 * u * v + (0.01 * top) ** 2) / (u * u + v * v + (0.01 * top) ** 2)).mean()


@case([5], [5])
class MaximumMeanDiscrepancy(nn.Module):
    def forward(self, source, target):
        n = int(source.size()[0]) + int(target.size()[0])
        total = torch.cat([source, target], dim=0)
        wide = total.unsqueeze(0).expand(int(total.size(0)), int(total.size(0)), int(total.size(1)))
        d = ((wide - wide.transpose(0, 1)) ** 2).sum(2)
        bandwidth = torch.sum(d.data) / (n**2 - n)
        bandwidth /= 4
        k = sum(torch.exp(-d / (bandwidth * 2**i)) for i in range(3))
        b = int(source.size()[0])
        return torch.mean(k[:b, :b] + k[b:, b:] - k[:b, b:] - k[b:, :b])


@case([4, 2], [5, 2])
class Sinkhorn(nn.Module):
    def forward(self, x, y):
        cost = (x.unsqueeze(-2) - y.unsqueeze(-3)).abs().pow(2).sum(-1)
        mu = torch.empty(x.shape[0], 4, dtype=torch.float, requires_grad=False).fill_(0.25)
        u, v = torch.zeros_like(mu), cost.new_zeros(x.shape[0], 5)
        for _ in range(6):
            before = u
            u = mu.log() - torch.logsumexp(v.unsqueeze(-2) - cost, dim=-1)
            v = np.log(0.2) - torch.logsumexp(u.unsqueeze(-1) - cost, dim=-2)
            if (u - before).abs().sum(-1).mean().item() < 0.1:
                break
        return (torch.exp(u.unsqueeze(-1) + v.unsqueeze(-2) - cost) * cost).sum((-2, -1))


@case([1, 4, 4], flags(1, 4, 4))
class BalancedEdges(nn.Module):
    def forward(self, x, label):
        mask = label.clone()
        positive, negative = np.sum(label.cpu().numpy() == 1), np.sum(label.cpu().numpy() == 0)
        mask[label == 1] = 1.0 * negative / (positive + negative)
        mask[label == 0] = 1.1 * positive / (positive + negative)
        return F.binary_cross_entropy(x.sigmoid(), label, weight=mask, reduce=False).sum()


@case([6], [6])
class Wing(nn.Module):
    def forward(self, pred, target):
        delta = (target - pred).abs()
        small, large = delta[delta < 1], delta[delta >= 1]
        losses = torch.log(1 + small / 2), large - (1 - math.log(1.5))
        return (losses[0].sum() + losses[1].sum()) / (len(losses[0]) + len(losses[1]))


@case([6], [6])
class ReverseHuber(nn.Module):
    def forward(self, pred, target):
        diff = (pred - target).abs()[(target > -1).detach()]
        c = 0.2 * torch.max(diff).data.cpu().numpy()
        return (-F.threshold(-diff, -float(c), 0.0) + F.threshold(diff**2 - c**2, 0.0, 0.0) / (2.0 * c)).sum()


@case([5], ints(2))
class MultiSimilarity(nn.Module):
    def forward(self, feats, labels):
        sim, loss = F.normalize(feats) @ F.normalize(feats).t(), []
        for i in range(feats.size(0)):
            pos, neg = sim[i][labels == labels[i]], sim[i][labels != labels[i]]
            pos = pos[pos < 1 - 1e-3]
            if len(neg) < 1 or len(pos) < 1:
                continue
            loss.append(torch.log(1 + torch.sum(torch.exp(-pos))) + torch.log(1 + torch.sum(torch.exp(neg))))
        if len(loss) == 0:
            return torch.zeros([], requires_grad=True)
        return sum(loss) / feats.size(0)


@case([4], ints(3))
class Prototypes(nn.Module):
    def forward(self, x, labels):
        loss = x.new_zeros(1)
        for c in torch.unique(labels):
            members = x[labels == c]
            loss = loss + (members - members.mean(0)).pow(2).sum()
        return loss / len(torch.unique(labels))


@case([5], ints(5))
class TopKAccuracy(nn.Module):
    def forward(self, output, target):
        pred = output.topk(3, 1, True, True)[1].t()
        correct = pred.eq(target.view(1, -1).expand_as(pred))
        scores = [correct[:k].reshape(-1).float().sum(0, keepdim=True).mul_(100.0 / target.size(0)) for k in (1, 3)]
        loss = F.cross_entropy(output, target)
        return loss, {"top1": scores[0].item(), "top3": round(scores[1].item(), 2), "loss": float(loss)}


@case([5], [5])
class BarlowTwins(nn.Module):
    def forward(self, a, b):
        c = a.T @ b
        c.div_(len(a))
        off = c.flatten()[:-1].view(4, 6)[:, 1:].flatten()
        return torch.diagonal(c).add_(-1).pow_(2).sum() + 0.1 * off.pow_(2).sum()


@case([], unit())
class CoxLikelihood(nn.Module):
    def forward(self, risk, time):
        n = len(time)
        at_risk = np.zeros([n, n], dtype=int)
        for i in range(n):
            for j in range(n):
                at_risk[i, j] = time[j] >= time[i]
        return -torch.mean(risk - torch.log(torch.sum(risk.exp() * torch.FloatTensor(at_risk), dim=1)))


@case([2, 8], [2, 8])
class PermutationInvariant(nn.Module):
    def forward(self, estimate, source):
        pairs = (estimate.unsqueeze(1) - source.unsqueeze(2)).pow(2).mean(-1)
        perms = source.new_tensor(list(itertools.permutations(range(2))), dtype=torch.long)
        hot = source.new_zeros((*perms.size(), 2)).scatter_(2, perms.unsqueeze(2), 1)
        loss, best = torch.einsum("bij,pij->bp", [pairs, hot]).min(1)
        order, out = torch.index_select(perms, 0, best), torch.zeros_like(estimate)
        for b in range(source.size(0)):
            for c in range(2):
                out[b, c] = estimate[b, order[b][c]]
        return loss.mean(), out


@case([4], [4])
class GuardedAgainstNan(nn.Module):
    def forward(self, x, y):
        loss = (x.abs().log() - y.abs().log()).pow(2).mean(1)
        loss[loss != loss] = 0
        if np.isnan(loss.sum().item()) or torch.isinf(loss).any():
            raise ValueError(f"the loss is {loss.sum().item():.3f}")
        return loss.mean() * np.sqrt(x.size(0))
