"""The model suite as a JAX user writes it, under the same names.

Weights are a tree in JAX's layouts, images are channels-last, and caches and the optimizer's state
are donated. Results are turned into PyTorch's layouts only to be checked, after the timing.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads.jax_workloads import adamw_update
from benchmarks.workloads.model_workloads import ADAMW, LEARNING_RATE

# From a workload's name to a function that takes the network's dimensions, its weights and the
# arguments. That returns a call, and what puts the call's result into PyTorch's layouts.
BINDERS = {}


def bind(workload, arrays, **options):
    dimensions, arguments, weights = workload.split(arrays)
    tree = Weights.of(weights)
    arguments, tree = jax.block_until_ready(([*map(jnp.array, arguments)], tree))
    return BINDERS[workload.name](dimensions[2:], tree, *arguments, **options)


def binder(*names):
    def register(function):
        BINDERS.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


@jax.tree_util.register_pytree_node_class
class Weights(dict):
    """A tree that keeps PyTorch's order, where a plain dictionary would be sorted."""

    @classmethod
    def of(cls, weights):
        tree = cls()
        for name, weight in weights.items():
            if weight.dtype.kind == "f":
                *path, leaf = name.split(".")
                layer = functools.reduce(lambda at, key: at.setdefault(key, cls()), path, tree)
                is_table = path[-1] in ("wte", "wpe")
                layer[leaf] = jnp.array(weight if is_table else _outputs_last(weight))
        return tree

    def tree_flatten(self):
        return tuple(self.values()), tuple(self)

    @classmethod
    def tree_unflatten(cls, names, values):
        return cls(zip(names, values))


def _outputs_last(weight):
    return weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T


def _as_is(result):
    return result


def _transposed(result):
    return [np.array(leaf).T for leaf in jax.tree.leaves(result)]


def linear(p, x):
    return x @ p["weight"] + p["bias"]


def layer_norm(p, x):
    return jax.nn.standardize(x, epsilon=1e-5) * p["weight"] + p["bias"]


def attend(query, keys, values, visible):
    scores = jnp.einsum("bhqd,bhkd->bhqk", query, keys) * query.shape[-1] ** -0.5
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    return jnp.einsum("bhqk,bhkd->bhqd", weights, values)


def attention(p, heads, x, cache, position):
    batch, length, _ = x.shape
    parts = jnp.split(linear(p["c_attn"], x), 3, -1)
    query, *new = (part.reshape(batch, length, heads, -1).swapaxes(1, 2) for part in parts)
    start = 0 if position is None else position[0]
    cache = [jax.lax.dynamic_update_slice_in_dim(*pair, start, 2) for pair in zip(cache, new)]
    if position is None:
        mixed = attend(query, *new, jnp.tri(length, dtype=bool))
    else:
        mixed = attend(query, *cache, jnp.arange(cache[0].shape[2]) <= position)
    return linear(p["c_proj"], mixed.swapaxes(1, 2).reshape(x.shape)), cache


def block(p, heads, x, cache=(), position=None):
    mixed, cache = attention(p["attn"], heads, layer_norm(p["ln_1"], x), cache, position)
    x += mixed
    hidden = jax.nn.gelu(linear(p["mlp"]["c_fc"], layer_norm(p["ln_2"], x)), approximate=True)
    return x + linear(p["mlp"]["c_proj"], hidden), cache


def gpt2(p, heads, tokens, caches, position=None):
    places = jnp.arange(tokens.shape[1]) if position is None else position
    x, updated = p["wte"]["weight"][tokens] + p["wpe"]["weight"][places], []
    for layer, *cache in zip(p["h"].values(), caches[::2], caches[1::2]):
        x, cache = block(layer, heads, x, cache, position)
        updated += cache
    return layer_norm(p["ln_f"], x[:, -1]) @ p["wte"]["weight"].T, updated


def normed_convolution(convolution, norm, x, stride=1):
    kernel = convolution["weight"]
    padding, layouts = [(len(kernel) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    x = jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=layouts)
    scale = norm["weight"] * jax.lax.rsqrt(norm["running_var"] + 1e-5)
    return (x - norm["running_mean"]) * scale + norm["bias"]


def residual_block(p, x):
    halves = "downsample" in p
    y = jax.nn.relu(normed_convolution(p["conv1"], p["bn1"], x, 2 if halves else 1))
    shortcut = normed_convolution(*p["downsample"].values(), x, 2) if halves else x
    return jax.nn.relu(normed_convolution(p["conv2"], p["bn2"], y) + shortcut)


def resnet(p, x):
    shrinks = len(p["conv1"]["weight"]) > 3
    x = jax.nn.relu(normed_convolution(p["conv1"], p["bn1"], x, 2 if shrinks else 1))
    if shrinks:
        padding = ((0, 0), (1, 1), (1, 1), (0, 0))
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage in (p[name] for name in p if name.startswith("layer")):
        for weights in stage.values():
            x = residual_block(weights, x)
    return linear(p["fc"], x.mean((1, 2)))


def _carrying(step, state, *arguments):
    """A call of `step(state, *arguments)`, which returns a result and the next state."""
    step = jax.jit(step, donate_argnums=0)

    def call():
        nonlocal state
        result, state = step(state, *arguments)
        return result, state

    return call


@binder()
def mlp_training(dimensions, weights, x, targets):
    def loss_of(p, x, targets):
        *hidden, last = p.values()
        for layer in hidden:
            x = jax.nn.relu(linear(layer, x))
        logits = jax.nn.log_softmax(linear(last, x))
        return -jnp.take_along_axis(logits, targets[:, None], -1).mean()

    def step(p, x, targets):
        loss, gradients = jax.value_and_grad(loss_of)(p, x, targets)
        return loss, jax.tree.map(lambda w, g: w - LEARNING_RATE * g, p, gradients)

    return _carrying(step, weights, x, targets), _transposed


@binder()
def block_training(dimensions, weights, x, targets):
    leaves, structure = jax.tree.flatten(weights)

    def loss_of(leaves, x, targets):
        return jnp.square(block(structure.unflatten(leaves), dimensions[1], x)[0] - targets).mean()

    def step(state, x, targets):
        loss, gradients = jax.value_and_grad(loss_of)(state[1], x, targets)
        settings = ADAMW["lr"], *ADAMW["betas"], ADAMW["eps"], ADAMW["weight_decay"]
        return loss, adamw_update(state, gradients, *settings)

    moments = ([jnp.zeros_like(leaf) for leaf in leaves] for _ in range(2))
    call = _carrying(step, (jnp.float32(0), leaves, *moments), x, targets)
    return call, lambda result: _transposed([result[0], result[1][1]])


@binder()
def block_inference(dimensions, weights, x):
    return functools.partial(jax.jit(lambda p, x: block(p, dimensions[1], x)), weights, x), _as_is


@binder()
def block_token(dimensions, weights, x, position, *cache):
    def step(cache, p, x, position):
        return block(p, dimensions[1], x, cache, position)

    return _carrying(step, list(cache), weights, x, position), _as_is


@binder("small_cnn", "resnet18")
def classify(dimensions, weights, images):
    return functools.partial(jax.jit(resnet), weights, images.transpose(0, 2, 3, 1)), _as_is


@binder()
def unrolled_lstm(dimensions, weights, sequence, hidden, cell, unroll=False):
    @jax.jit
    def run(p, sequence, hidden, cell):
        def step(state, from_input):
            hidden, cell = state
            gates = from_input + hidden @ p["recurrent"]["weight"]
            admit, forget, new, emit = jnp.split(gates, 4, 1)
            cell = jax.nn.sigmoid(forget) * cell + jax.nn.sigmoid(admit) * jnp.tanh(new)
            hidden = jax.nn.sigmoid(emit) * jnp.tanh(cell)
            return (hidden, cell), hidden

        from_inputs = linear(p["input"], sequence)
        (_, cell), outputs = jax.lax.scan(step, (hidden, cell), from_inputs, unroll=unroll)
        return outputs, cell

    return functools.partial(run, weights, sequence, hidden, cell), _as_is


@binder()
def gpt2_prefill(dimensions, weights, tokens, *caches):
    def step(caches, p, tokens):
        return gpt2(p, dimensions[1], tokens, caches)

    return _carrying(step, list(caches), weights, tokens), _as_is


@binder()
def gpt2_decode(dimensions, weights, token, position, *caches):
    def step(caches, p, token, position):
        return gpt2(p, dimensions[1], token, caches, position)

    return _carrying(step, list(caches), weights, token, position), _as_is
