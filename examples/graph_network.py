"""Train a graph convolutional network to find the communities of a graph.

    python examples/graph_network.py

Few nodes have a label, and a node's own features say little. Its neighbours' say more, and two
products with the sparse adjacency matrix bring those in. The whole training step is compiled.
"""

import argparse
import time

import stridewise as torch
import stridewise.nn.functional as F
from stridewise import nn

COMMUNITIES, FEATURES = 8, 32
DEGREE = 10  # Edges that start at each node,
LOYALTY = 0.75  # of which this share stays in its community.
LABELLED = 0.05


def random_graph(nodes):
    """The edges, the nodes' features, and their communities."""
    communities = torch.arange(nodes) % COMMUNITIES
    starts = torch.arange(nodes).repeat(DEGREE)
    near = torch.randint(nodes // COMMUNITIES, starts.shape) * COMMUNITIES + communities[starts]
    ends = torch.where(torch.rand(starts.shape) < LOYALTY, near, torch.randint(nodes, starts.shape))
    features = 0.25 * torch.randn(COMMUNITIES, FEATURES)[communities] + torch.randn(nodes, FEATURES)
    return torch.stack([starts, ends]), features, communities


def normalised_adjacency(edges, nodes):
    """With edges both ways and a loop at each node, divided by the roots of both ends' degrees."""
    pairs = torch.cat([edges, edges.flip(0), torch.arange(nodes).expand(2, nodes)], 1)
    links = torch.sparse_coo_tensor(pairs, torch.ones(pairs.shape[1]), (nodes, nodes)).coalesce()
    scale = torch.sparse.sum(links, 1).to_dense().rsqrt()
    return (links * scale * scale[:, None]).to_sparse_csr()


class GraphNetwork(nn.Module):
    def __init__(self, adjacency, hidden=32):
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        self.first, self.second = nn.Linear(FEATURES, hidden), nn.Linear(hidden, COMMUNITIES)

    def forward(self, features):
        hidden = (self.adjacency @ self.first(features)).relu()
        return self.adjacency @ self.second(F.dropout(hidden, 0.2, self.training))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--no-compile", action="store_true", help="run eagerly")
    options = parser.parse_args(arguments)

    torch.manual_seed(0)
    edges, features, communities = random_graph(options.nodes)
    model = GraphNetwork(normalised_adjacency(edges, options.nodes))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    known = int(options.nodes * LABELLED)

    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(features)[:known], communities[:known])
        loss.backward()
        optimizer.step()
        return loss.detach()

    train, started = step if options.no_compile else torch.compile(step), time.perf_counter()
    for number in range(1, options.steps + 1):
        loss = train()
        if number % 20 == 0:
            print(f"step {number}: loss {loss:.3f}, {time.perf_counter() - started:.1f} s")

    with torch.no_grad():
        guesses = model.eval()(features).argmax(1)
    accuracy = (guesses == communities)[known:].float().mean().item()
    print(f"{accuracy:.1%} of the unlabelled nodes are placed correctly")
    return accuracy


if __name__ == "__main__":
    main()
