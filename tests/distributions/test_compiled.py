"""Under `compile`: eager mode's numbers, draws and errors, in as few graphs as can be."""

import pytest

import stridewise as torch
from stridewise import distributions as D, nn
from tests.compiled import assert_same, assert_steps_agree, noise, repeated
from tests.distributions.families import ALL, World

# One for each way of drawing, and each kind of linear algebra.
KINDS = "Beta Binomial Mixture Multivariate Negative VonMises"
SOURCES = [next(x for x in ALL if x.startswith(kind)) for kind in KINDS.split()]


@pytest.mark.parametrize("source", SOURCES)
def test_draws_densities_and_gradients(source):
    def observe(compile):
        def run():
            distribution = world(source)
            x = distribution.rsample() if distribution.has_rsample else distribution.sample()
            return x, distribution.log_prob(x)

        torch.manual_seed(0)
        world = World()
        x, log_prob = compile(run)()
        return [
            x.contiguous(),
            log_prob.contiguous(),
            *map(torch.tensor, world.gradients(log_prob)),
        ]

    for got, expected in zip(observe(torch.compile), observe(lambda run: run)):
        torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-8)


def gaussian(x, y, validate):
    posterior = D.Normal(x, y.exp(), validate)
    return posterior.log_prob(posterior.rsample()), D.kl_divergence(
        posterior, D.Normal(0, 1, validate)
    )


def categorical(x, y, validate):
    policy = D.Categorical(logits=x, validate_args=validate)
    return policy.log_prob(y.argmax(-1)), policy.entropy()


def squashed(x, y, validate):
    base = D.Independent(D.Normal(x, y.exp(), validate), 1)
    policy = D.TransformedDistribution(base, D.TanhTransform(cache_size=1), validate)
    return policy.log_prob(policy.rsample())


def gamma(x, y, validate):
    return D.Gamma(x.exp(), y.exp(), validate).rsample()


@pytest.mark.parametrize("function", [gaussian, categorical, squashed, gamma])
def test_only_validation_splits_the_graph(function):
    x, y = noise(4, 3), noise(4, 3, seed=1)
    checked, unchecked = (torch.explain(function)(x, y, validate) for validate in (True, False))
    assert not checked.breaks and not unchecked.breaks
    assert len(checked.splits) <= 3 and not unchecked.splits
    for validate in (True, False):

        def prepare(validate=validate):
            return function, lambda step: step(x, y, validate)

        # A direct call makes its checks first, so it cannot check what it has yet to draw.
        checks_draws = validate and function in (gaussian, squashed)
        assert assert_steps_agree(prepare, calls=4) or checks_draws


def test_a_direct_call_still_validates():
    def entropy(scale):
        return D.Normal(0, scale * 2).entropy()

    compiled, good = torch.compile(entropy, fullgraph=True), torch.ones(3)
    assert_same(repeated(compiled, good)[-1], entropy(good))
    assert torch.stats(compiled).direct_calls
    for function in (compiled, torch.compile(entropy)):
        with pytest.raises(ValueError, match="parameter scale"):
            function(-good)


@pytest.fixture(params=["eager", "compiled"])
def compile(request):
    torch.manual_seed(0)
    return torch.compile if request.param == "compiled" else lambda function: function


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_a_variational_autoencoder_learns(compile):
    patterns = torch.eye(4).repeat_interleave(4, 1).repeat(8, 1)  # Each lights 4 of 16 pixels.
    encoder, decoder = (
        nn.Linear(16, 4),
        nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16)),
    )
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=0.05)

    @compile
    def evidence(x):
        loc, log_scale = encoder(x).chunk(2, -1)
        posterior = D.Normal(loc, log_scale.exp())
        likelihood = D.Bernoulli(logits=decoder(posterior.rsample())).log_prob(x).sum(-1)
        return (likelihood - D.kl_divergence(posterior, D.Normal(0, 1)).sum(-1)).mean()

    for _ in range(100):
        descend(optimizer, -evidence(patterns))
    # A decoder that ignores its code cannot do better than -9.0. The best is -log(4).
    assert evidence(patterns.repeat(16, 1)) > -3.5


def walk(places, actions):
    """A corridor of five places. An action is a step left or right, and the middle pays."""
    places = (places + 2 * actions - 1).clamp(0, 4)
    return places, (places == 2).float()


def test_proximal_policy_optimisation_learns(compile):
    network = nn.Linear(5, 3)  # Two logits, and the value.
    optimizer = torch.optim.Adam(network.parameters(), lr=0.1)
    codes = torch.eye(5)

    def judge(observations):
        outputs = network(observations)
        return D.Categorical(logits=outputs[..., :2]), outputs[..., 2]

    @compile
    @torch.no_grad()
    def act(observations):
        policy, value = judge(observations)
        actions = policy.sample()
        return actions, policy.log_prob(actions), value

    @compile
    def loss(observations, actions, old_log_probs, advantages, returns):
        policy, value = judge(observations)
        ratio = (policy.log_prob(actions) - old_log_probs).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return ((value - returns).square() - gain - 0.01 * policy.entropy()).mean()

    earned = []
    for _ in range(12):
        places, steps = 4 * torch.randint(2, (64,)), []
        for _ in range(4):
            observations = codes[places]
            actions, log_probs, values = act(observations)
            places, rewards = walk(places, actions)
            steps.append((observations, actions, log_probs, values, rewards))
        *seen, values, rewards = map(torch.stack, zip(*steps))
        returns = rewards.flip(0).cumsum(0).flip(0)
        for _ in range(4):
            descend(optimizer, loss(*seen, returns - values, returns))
        earned.append(returns[0].mean())
    assert earned[0] < 1 and earned[-1] > 1.8  # At most 2 can be earned.
