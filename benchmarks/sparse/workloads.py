"""The sparse suite, in float32. A workload's first three arrays are a matrix in CSR or BSR form.

Each peer tries the formats that could be its fastest. Building a matrix is not timed for anyone.
"""

import dataclasses
import warnings

import numpy as np
from scipy import sparse

from stridewise.bench.workloads import Workload

ITERATIONS = 20
DAMPING = 0.85


@dataclasses.dataclass(frozen=True)
class Sparse(Workload):
    """`define` is given a library, or None for SciPy, whose arrays have the same operators."""

    variants: dict = dataclasses.field(default_factory=dict)

    def bind(self, torch, arrays, form="stored", **options):
        values, columns, starts, *dense = arrays
        size = (len(starts) - 1) * (values.shape[1] if values.ndim > 1 else 1)
        function = self.define(torch, **options)
        if torch is None:
            kind = sparse.bsr_array if values.ndim > 1 else sparse.csr_array
            matrix = kind((values, columns, starts), (size, size))
            return function, [matrix if form == "stored" else matrix.asformat(form), *dense]
        indices = [torch.tensor(each) for each in (starts, columns)]
        indices = [each.long() for each in indices] if form == "int64" else indices
        build = torch.sparse_bsr_tensor if values.ndim > 1 else torch.sparse_csr_tensor
        with warnings.catch_warnings(action="ignore"):
            matrix = build(*indices, torch.tensor(values), (size, size))
            matrix = matrix.to_dense() if form in ("dense", "csr") else matrix
            matrix = matrix.to_sparse_csr() if form == "csr" else matrix
        return function, [matrix, *map(torch.tensor, dense)]


def _parts(matrix):
    indices = [each.astype(np.int32) for each in (matrix.indices, matrix.indptr)]
    return [matrix.data.astype(np.float32), *indices]


def _laplacian(random, side):
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return [*_parts(sparse.kronsum(line, line, format="csr")), random.normal(side * side)]


def _power_law(random, nodes, degree):
    """Both ends of an edge follow Zipf's law, and the hubs are numbered at random."""
    ranks = nodes * random.generator.random((2, nodes * degree)) ** 3
    ends = random.generator.permutation(nodes)[ranks.astype(np.int64)]
    graph = sparse.csr_array((np.ones(ends.shape[1], np.float32), tuple(ends)), (nodes, nodes))
    return graph.sign()


def _web(random, nodes, degree):
    """Each column shares its page's rank among its links."""
    links = _power_law(random, nodes, degree)
    shares = (links / np.maximum(links.sum(0), 1)).tocsr()
    return [*_parts(shares), np.full(nodes, 1 / nodes, np.float32)]


def _graph_layer(random, nodes, degree, features):
    """As is usual, an edge is divided by the roots of the degrees of both its ends."""
    graph = _power_law(random, nodes, degree)
    rows, columns = [np.maximum(graph.sum(axis), 1) ** 0.5 for axis in (1, 0)]
    normalised = (graph / rows[:, None] / columns).tocsr()
    weight = random.normal(features, features) / np.float32(features**0.5)
    return [*_parts(normalised), random.normal(nodes, features), weight, random.normal(features)]


def _pruned_layer(random, batch, features, block):
    kept = sparse.csr_array(random.generator.random((features // block,) * 2) < 0.1)
    blocks = random.normal(kept.nnz, block, block) / np.float32((features / 10) ** 0.5)
    return [blocks, *_parts(kept)[1:], random.normal(batch, features), random.normal(features)]


def _sampling(random, nodes, degree, features):
    factors = [random.normal(nodes, features) for _ in range(2)]
    return [*_parts(_power_law(random, nodes, degree)), *factors]


def laplacian_product(torch):
    return lambda a, x: a @ x


def conjugate_gradients(torch):
    def solve(a, b):
        x, residual, direction, error = b * 0, b, b, b @ b
        for _ in range(ITERATIONS):
            image = a @ direction
            step = error / (direction @ image)
            x, residual = x + step * direction, residual - step * image
            error, before = residual @ residual, error
            direction = residual + error / before * direction
        return x

    return solve


def pagerank(torch):
    def rank(links, ranks):
        for _ in range(ITERATIONS):
            ranks = DAMPING * (links @ ranks) + (1 - DAMPING) / ranks.shape[0]
        return ranks

    return rank


def _with_kept_transpose(torch):
    """PyTorch would otherwise convert the matrix in each backward pass."""
    kept = []

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, x):
            if not kept:
                kept.append(a.t().to_sparse_csr())
            return a @ x

        @staticmethod
        def backward(ctx, grad):
            return None, kept[0] @ grad

    return Product.apply


def graph_convolution(torch, keeps_transpose=False):
    """Forward and backward. The activation is smooth, so that rounding flips no gradient."""

    def by_hand(a, x, weight, bias):
        out = np.tanh(a @ (x @ weight) + bias)
        inner = 2 * out * (1 - out * out)
        spread = a.T @ inner
        return out, spread @ weight.T, x.T @ spread, inner.sum(0)

    def step(a, *dense):
        x, weight, bias = leaves = [each.detach().requires_grad_() for each in dense]
        out = (multiply(a, x @ weight) + bias).tanh()
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    if torch is None:
        return by_hand
    multiply = _with_kept_transpose(torch) if keeps_transpose else torch.mm
    return step


def block_sparse_linear(torch):
    if torch is None:
        return lambda weight, x, bias: (weight @ x.T).T + bias
    return lambda weight, x, bias: torch.nn.functional.linear(x, weight, bias)


def sampled_addmm(torch):
    def by_hand(mask, a, b):
        rows = np.repeat(np.arange(len(a)), np.diff(mask.indptr))
        starts = range(0, mask.nnz, 1024)  # In pieces that stay in the cache.
        pieces = ((a[rows[at : at + 1024]], b[mask.indices[at : at + 1024]]) for at in starts)
        return mask.data + np.concatenate([np.einsum("ek,ek->e", *piece) for piece in pieces])

    if torch is None:
        return by_hand
    return lambda mask, a, b: torch.sparse.sampled_addmm(mask, a, b.t()).values()


def _forms(torch=("int64",), scipy=()):
    engines = {"torch": torch, "scipy": scipy}
    return {name: [{"form": form} for form in forms] for name, forms in engines.items()}


GRID = {"tiny": (9,), "large": (1000,)}
GRAPH = {"tiny": (50, 4, 6), "large": (100_000, 10, 64)}
SPARSE = (
    Sparse(laplacian_product, _laplacian, GRID, _forms(scipy=("dia", "csc"))),
    Sparse(conjugate_gradients, _laplacian, GRID, _forms(scipy=("dia",))),
    Sparse(pagerank, _web, {"tiny": (50, 4), "large": (500_000, 10)}, _forms(scipy=("coo", "csc"))),
    Sparse(graph_convolution, _graph_layer, GRAPH, {"torch": [{"keeps_transpose": True}]}),
    Sparse(
        block_sparse_linear,
        _pruned_layer,
        {"tiny": (5, 64, 8), "large": (256, 4096, 32)},
        _forms(("int64", "csr", "dense"), ("csr",)),
    ),
    Sparse(sampled_addmm, _sampling, GRAPH, _forms()),
)
