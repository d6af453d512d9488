"""The training suite: forward and backward passes, and an optimizer's step."""

from typing import ClassVar

from stridewise.bench.workloads import Workload, sized

PARAMETERS = 50


def cross_entropy(torch):
    def loss_and_gradient(logits, targets):
        loss = torch.nn.functional.cross_entropy(logits, targets)
        return loss.detach(), *torch.autograd.grad(loss, logits)

    return loss_and_gradient


def swiglu(torch):
    functional = torch.nn.functional

    def output_and_gradients(x, weight, upstream):
        gate, value = functional.rms_norm(x, weight.shape, weight, 1e-6).chunk(2, dim=-1)
        out = functional.silu(gate) * value
        return out.detach(), *torch.autograd.grad(out, (x, weight), upstream)

    return output_and_gradients


def adamw(torch):
    return torch.optim.AdamW


class Backward(Workload):
    """Every argument but the last needs a gradient."""

    def bind(self, torch, arrays):
        function, tensors = super().bind(torch, arrays)
        for tensor in tensors[:-1]:
            tensor.requires_grad_()
        return function, tensors


class OptimizerStep(Workload):
    """The inputs are the parameters and then their gradients."""

    # The default on a CPU is a loop over the parameters, and each of these may beat it.
    # `torch.compile` cannot look into a fused optimizer, so there it would only repeat eager's.
    variants: ClassVar = {
        "torch": ({"foreach": True}, {"fused": True}),
        "torch.compile": ({"foreach": True},),
    }

    def bind(self, torch, arrays, **options):
        optimizer_class, tensors = super().bind(torch, arrays)
        parameters = tensors[:PARAMETERS]
        for parameter, gradient in zip(parameters, tensors[PARAMETERS:]):
            parameter.requires_grad_().grad = gradient
        optimizer = optimizer_class(parameters, **options)

        def step():
            optimizer.step()
            return parameters

        return step, []

    def least_bytes(self, inputs, outputs):
        """Parameters and both moments are read and written, and gradients are read."""
        return 7 * sum(array.nbytes for array in outputs)


def _logits(random, rows, classes):
    return [random.normal(rows, classes), random.generator.integers(classes, size=rows)]


def _activations(random, rows, width):
    return [random.normal(rows, width), random.normal(width), random.normal(rows, width // 2)]


def _parameters(random, width):
    """Weights and biases, small enough for a wrong step to show."""
    shapes = [(width, width), (width,)] * PARAMETERS
    return [0.02 * random.normal(*shape) for shape in shapes]


TRAINING = (
    Backward(cross_entropy, _logits, sized((5, 37), (128, 4099), (512, 50_257))),
    Backward(swiglu, _activations, sized((5, 40), (256, 1024), (9000, 2048))),
    OptimizerStep(adamw, _parameters, sized((6,), (112,), (768,))),
)
