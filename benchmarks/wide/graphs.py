"""Learning and algorithms on graphs, which are lists of edges."""

from benchmarks.wide.program import integers, program


def _graph(random, nodes, edges, width):
    weight = random.normal(width, width) / width**0.5
    return [weight, random.normal(nodes, width), integers(random, nodes, 2, edges)]


@program(_graph, tiny=(9, 30, 4), usual=(5000, 40_000, 64))
def graph_convolution(torch, weight, x, edges):
    source, target = edges
    degree = x.new_ones(x.shape[0]).scatter_add_(0, target, x.new_ones(target.shape[0]))
    scale, hidden = degree.rsqrt(), x @ weight
    messages = hidden[source] * (scale[source] * scale[target])[:, None]
    return torch.relu((hidden / degree[:, None]).index_add_(0, target, messages))


@program(_graph, tiny=(9, 30, 8), usual=(3000, 20_000, 32), differentiated=1)
def graph_attention(torch, weight, x, edges):
    source, target = edges
    hidden = (x @ weight).view(x.shape[0], 4, -1)
    scores = torch.nn.functional.leaky_relu((hidden[source] * hidden[target]).sum(-1), 0.2)
    index, blank = target[:, None].expand_as(scores), x.new_zeros(x.shape[0], 4)
    peaks = blank.scatter_reduce(0, index, scores.detach(), "amax", include_self=False)
    weights = (scores - peaks[target]).exp()
    weights = weights / blank.index_add(0, target, weights)[target]
    out = torch.zeros_like(hidden).index_add(0, target, weights[..., None] * hidden[source])
    loss = out.square().mean()
    return loss.detach(), *torch.autograd.grad(loss, weight)


@program(_graph, tiny=(9, 30, 4), usual=(4000, 30_000, 32))
def edge_convolution(torch, weight, x, edges):
    source, target = edges
    messages = torch.relu((x[source] - x[target]) @ weight)
    index = target[:, None].expand_as(messages)
    return torch.zeros_like(x).scatter_reduce(0, index, messages, "amax", include_self=False)


@program(
    lambda random, nodes, edges: [random.uniform(0, 1, nodes), integers(random, nodes, 2, edges)],
    tiny=(9, 30),
    usual=(20_000, 100_000),
)
def page_rank(torch, preference, edges):
    source, target = edges
    degree = torch.bincount(source, minlength=preference.shape[0]).clamp(min=1)
    rank = restart = preference / preference.sum()
    for _ in range(10):
        received = torch.zeros_like(rank).index_add_(0, target, (rank / degree)[source])
        rank = 0.15 * restart + 0.85 * received
    return rank


@program(
    lambda random, nodes, edges: [
        random.generator.permutation(nodes),
        integers(random, nodes, 2, edges),
    ],
    tiny=(9, 6),
    usual=(20_000, 60_000),
)
def connected_components(torch, labels, edges):
    source, target = torch.cat([edges, edges.flip(0)], dim=1)
    while True:
        lowest = labels.scatter_reduce(0, target, labels[source], "amin")
        if torch.equal(lowest, labels):
            return labels
        labels = lowest


def _triples(random, entities, count):
    tables = [random.normal(entities, 64), random.normal(20, 64)]
    return [*tables, integers(random, entities, 3, count), integers(random, 20, count)]


@program(_triples, tiny=(9, 6), usual=(10_000, 4096), differentiated=2)
def link_prediction(torch, entities, relations, nodes, kinds):
    functional = torch.nn.functional
    head, tail, corrupted = functional.embedding(nodes, entities)
    moved = head + functional.embedding(kinds, relations)
    margin = (moved - tail).norm(dim=1) - (moved - corrupted).norm(dim=1)
    loss = functional.softplus(margin + 1).mean()
    return loss.detach(), *torch.autograd.grad(loss, (entities, relations))
