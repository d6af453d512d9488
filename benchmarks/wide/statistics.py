"""Statistics and classical machine learning."""

import math

import numpy as np

from benchmarks.wide.program import but_for_near_ties, integers, program
from stridewise.bench.measures import relative_error


@program(
    lambda random, days, assets: [0.01 * random.normal(days, assets)],
    tiny=(30, 5),
    usual=(2000, 256),
)
def rolling_statistics(torch, returns):
    window = 20
    sums, squares = returns.cumsum(0), (returns**2).cumsum(0)
    mean = (sums[window:] - sums[:-window]) / window
    variance = (squares[window:] - squares[:-window]) / window - mean**2
    prices = sums.exp()
    drawdown = 1 - prices / prices.cummax(0).values
    return mean, variance.clamp(min=0).sqrt(), drawdown.amax(0)


@program(lambda random, count: [random.normal(count)], tiny=(50,), usual=(500_000,), tolerance=1e-3)
def histograms(torch, values):
    edges = torch.arange(-32, 33, dtype=values.dtype) / 8
    bins = torch.bucketize(values, edges)
    counts = torch.bincount(bins, minlength=66)
    means = torch.bincount(bins, weights=values, minlength=66) / counts.clamp(min=1)
    return counts, means, torch.histc(values, bins=64, min=-4, max=4)


@program(
    lambda random, queries, points: [random.normal(queries, 16), random.normal(points, 16)],
    tiny=(7, 30),
    usual=(512, 4096),
    measures=(relative_error, but_for_near_ties),
)
def nearest_neighbours(torch, queries, points):
    distances, indices = torch.cdist(queries, points).topk(8, dim=1, largest=False)
    return distances, indices


def _observations(random, count):
    return [np.float32([0.1, 0.2, -1]), random.normal(count, 4), random.normal(count, 1)]


@program(_observations, tiny=(9,), usual=(400,), differentiated=1)
def gaussian_process(torch, logarithms, x, y):
    length, scale, noise = logarithms.exp()
    squared = ((x[:, None] - x[None]) ** 2).sum(-1)
    kernel = scale * torch.exp(-0.5 * squared / length**2)
    factor = torch.linalg.cholesky(kernel + noise * torch.eye(x.shape[0], dtype=x.dtype))
    loss = 0.5 * (y * torch.cholesky_solve(y, factor)).sum() + factor.diagonal().log().sum()
    return loss.detach(), *torch.autograd.grad(loss, logarithms)


def _clusters(random, count, clusters):
    centres = 3 * random.normal(clusters, 16)
    return [centres[integers(random, clusters, count)] + random.normal(count, 16), centres]


@program(_clusters, tiny=(40, 3), usual=(20_000, 32))
def k_means(torch, points, centres):
    for _ in range(3):
        labels = torch.cdist(points, centres).argmin(dim=1)
        sums = torch.zeros_like(centres).index_add_(0, labels, points)
        counts = torch.bincount(labels, minlength=centres.shape[0])
        centres = sums / counts.clamp(min=1)[:, None]
    return centres


@program(_clusters, tiny=(40, 3), usual=(10_000, 8))
def gaussian_mixture(torch, points, means):
    variances, shares = torch.ones_like(means), torch.ones_like(means[:, 0])
    for _ in range(2):
        misfit = (points[:, None] - means) ** 2 / variances + torch.log(2 * math.pi * variances)
        responsibility = torch.softmax(shares.log() - 0.5 * misfit.sum(-1), dim=1)
        shares = responsibility.sum(0)
        means = responsibility.t() @ points / shares[:, None]
        variances = responsibility.t() @ points**2 / shares[:, None] - means**2 + 1e-3
    return means, variances


@program(
    lambda random, rows, columns: [
        random.normal(rows, columns),
        random.uniform(0, 1, rows).round(),
    ],
    tiny=(40, 3),
    usual=(10_000, 32),
)
def logistic_regression(torch, x, y):
    weights, ridge = x.new_zeros(x.shape[1]), torch.eye(x.shape[1], dtype=x.dtype)
    for _ in range(5):
        p = torch.sigmoid(x @ weights)
        hessian = x.t() @ (x * (p * (1 - p))[:, None]) + ridge
        weights = weights - torch.linalg.solve(hessian, x.t() @ (p - y) + weights)
    return weights


@program(
    lambda random, draws, count: [random.normal(count), integers(random, count, draws, count)],
    tiny=(9, 20),
    usual=(1000, 1000),
)
def bootstrap_interval(torch, data, draws):
    resampled = data[draws]
    ratios = resampled.mean(1) / resampled.std(1)
    return torch.quantile(ratios, data.new_tensor([0.025, 0.5, 0.975]))


@program(lambda random, *shape: [random.normal(*shape)], tiny=(4, 20), usual=(64, 2000))
def rank_correlation(torch, series):
    ranks = series.argsort(dim=1, stable=True).argsort(dim=1).to(series.dtype)
    return torch.corrcoef(ranks)


@program(
    lambda random, places, count: [random.normal(places), random.normal(count)],
    tiny=(7, 20),
    usual=(512, 4000),
)
def kernel_density(torch, places, data):
    bandwidth = 1.06 * data.std() * data.shape[0] ** -0.2
    kernels = torch.distributions.Normal(data, bandwidth, validate_args=False)
    return torch.logsumexp(kernels.log_prob(places[:, None]), dim=1) - math.log(data.shape[0])


def _emissions(random, steps, batch):
    return [random.normal(16, 16), random.normal(16, 30), integers(random, 30, steps, batch)]


@program(_emissions, tiny=(4, 3), usual=(100, 32))
def hidden_markov(torch, transitions, emissions, symbols):
    transitions, emissions = transitions.log_softmax(1), emissions.log_softmax(1).t()
    alpha = emissions[symbols[0]] - math.log(16)
    for step in range(1, symbols.shape[0]):
        alpha = torch.logsumexp(alpha[:, :, None] + transitions, dim=1) + emissions[symbols[step]]
    return torch.logsumexp(alpha, dim=1)
