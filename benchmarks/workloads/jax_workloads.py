"""The workloads as a JAX user writes them, under the same names."""

import functools
import math

import jax
import jax.numpy as jnp

# From a workload's name to a function that takes its inputs and returns a call of it.
BINDERS = {}


def jitted(function):
    BINDERS[function.__name__] = lambda *inputs: functools.partial(jax.jit(function), *inputs)
    return function


def stateful(binder):
    BINDERS[binder.__name__] = binder
    return binder


def rms_norm(x, weight):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight


@jitted
def gelu(x, residual, bias):
    return jax.nn.gelu(x + bias, approximate=True) + residual


@jitted
def black_scholes(spot, strike, years):
    rate, volatility = 0.02, 0.3
    spread = volatility * jnp.sqrt(years)
    d1 = (jnp.log(spot / strike) + (rate + volatility**2 / 2) * years) / spread
    n1, n2 = (0.5 * (1 + jax.lax.erf(d * math.sqrt(0.5))) for d in (d1, d1 - spread))
    discounted = strike * jnp.exp(-rate * years)
    call = spot * n1 - discounted * n2
    return call, call - spot + discounted


@jitted
def layer_norm(x, residual, weight, bias):
    return jax.nn.standardize(x + residual, epsilon=1e-5) * weight + bias


@jitted
def softmax(scores, hidden):
    return jax.nn.softmax(jnp.where(hidden, -jnp.inf, scores * 0.125))


@jitted
def rotary(x, weight, cos, sin):
    heads = rms_norm(x, weight).reshape(*x.shape[:2], -1, 2 * cos.shape[1]).swapaxes(1, 2)
    a, b = jnp.split(heads, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


@jitted
def transposed_add(a, b):
    return jax.nn.relu(b + a.T * 2)


@jitted
def column_sums(x, g):
    return (x * g).sum(0), g.sum(0)


@jitted
def stencil(u):
    around = u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return u.at[1:-1, 1:-1].set(0.2 * around)


@jitted
def n_body(positions, masses):
    offsets = positions - positions[:, None]
    pull = masses * (jnp.square(offsets).sum(-1) + 0.01) ** -1.5
    return masses[:, None] * (offsets * pull[..., None]).sum(1)


@jitted
def small_ops(x, y):
    for _ in range(5):
        x = jax.nn.relu(x * y + 0.5) * 0.9 - y
    return x


@jitted
@jax.value_and_grad
def cross_entropy(logits, targets):
    chosen = jnp.take_along_axis(logits, targets[:, None], -1)[:, 0]
    return jnp.mean(jax.nn.logsumexp(logits, -1) - chosen)


@jitted
def swiglu(x, weight, upstream):
    def forward(x, weight):
        gate, value = jnp.split(rms_norm(x, weight), 2, -1)
        return jax.nn.silu(gate) * value

    out, pull_back = jax.vjp(forward, x, weight)
    return out, *pull_back(upstream)


def adamw_update(state, gradients, rate=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, decay=0.01):
    count, parameters, means, squares = state
    count += 1
    means = [beta1 * m + (1 - beta1) * g for m, g in zip(means, gradients)]
    squares = [beta2 * v + (1 - beta2) * g * g for v, g in zip(squares, gradients)]
    step_size, unbias = rate / (1 - beta1**count), 1 / (1 - beta2**count)
    parameters = [
        p * (1 - rate * decay) - step_size * m / (jnp.sqrt(v * unbias) + eps)
        for p, m, v in zip(parameters, means, squares)
    ]
    return count, parameters, means, squares


adamw_step = jax.jit(adamw_update, donate_argnums=0)


@stateful
def adamw(*inputs):
    parameters, gradients = list(inputs[: len(inputs) // 2]), inputs[len(inputs) // 2 :]
    state = None

    def step():
        nonlocal state
        if state is None:  # As in PyTorch, the first step makes the moments.
            moments = ([jnp.zeros_like(p) for p in parameters] for _ in range(2))
            state = (jnp.float32(0), parameters, *moments)
        state = adamw_step(state, gradients)
        return state[1]

    return step
