"""The statements that the fuzzer builds programs from."""

import stridewise as torch

ERRORS = (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError)


class Scope:
    """A program that is run as it is written, so that each statement fits what exists."""

    numbers = (2, 3, -1, "k")
    prefix = "v"  # Of the names that it gives.

    def __init__(self, choose, values, largest):
        self.choose, self.largest, self.lines = choose, largest, []
        self.values = {"torch": torch, "F": torch.nn.functional, **values}

    def names(self):
        return [name for name, value in self.values.items() if isinstance(value, torch.Tensor)]

    def tensor(self):
        """The name of a tensor, most likely a recent one."""
        names = self.names()
        return self.choose.choice(names[-3:] if self.choose.random() < 0.6 else names)

    def partner(self, name):
        """A tensor of the same shape if there is another, and otherwise any."""
        alike = [
            each for each in self.names() if self.values[each].shape == self.values[name].shape
        ]
        return self.choose.choice(alike) if self.choose.random() < 0.7 else self.tensor()

    def dim(self, name):
        return self.choose.randrange(max(self.values[name].ndim, 1))

    def key(self, name):
        parts = (":", ":", ":", "1:", ":-1", "1:-1", "::2", "1::3", ":2", "0", "-1", "None", "k:")
        count = self.choose.randint(1, max(self.values[name].ndim, 1))
        return ", ".join(self.choose.choice(parts) for _ in range(count))

    def pick(self, *templates):
        x = self.tensor()
        order = self.choose.sample(range(self.values[x].ndim), self.values[x].ndim)
        fields = {"x": x, "y": self.partner(x), "z": self.partner(x), "order": order}
        fields |= {"d": self.dim(x), "e": self.dim(x), "key": self.key(x)}
        fields |= {"n": self.choose.choice(self.numbers), "keep": self.choose.random() < 0.5}
        return self.choose.choice(templates).format(**fields)

    def try_statement(self, make):
        """Keep a statement if it runs and its result is not huge. A failed one changes nothing."""
        text, name = make(self), f"{self.prefix}{len(self.lines)}"
        line = text[1:] if text.startswith("!") else f"{name} = {text}"
        try:
            exec(line, self.values)
        except ERRORS:
            return
        finally:
            self.values.pop("i", None)  # It is one statement's own.
        if name in self.values and self.values[name].numel() > self.largest:
            del self.values[name]
        else:
            self.lines.append(line)


def view(scope):
    return scope.pick(
        "{x}[{key}]",
        "{x}[{key}]",
        "{x}.permute({order})",
        "{x}.transpose({d}, {e})",
        "{x}.reshape(-1)",
        "{x}.reshape({n}, -1)",
        "{x}.reshape({x}.shape[::-1])",
        "{x}.flatten({d})",
        "{x}.unflatten({d}, (-1, {n}))",
        "{x}.unsqueeze({d})",
        "{x}.expand_as({y})",
        "{x}.diagonal(0, {d}, {e})",
        "{x}.unfold({d}, 2, {n})",
        "{x}.contiguous()",
        "{x}.clone()",
        "{x}.detach()",
        "{x}.chunk(2, {d})[-1]",
        "{x}[..., None].expand(*{x}.shape, 3)",
        "{x}.as_strided((2, 2), (1, 1))",
    )


def rearrangement(scope):
    return scope.pick(
        "torch.cat([{x}, {y}], {d})",
        "torch.cat([{x}[{key}], {y}[{key}], {z}[{key}]], {d})",
        "torch.stack([{x}, {y}] * abs({n}) * 2, {d})",
        "F.pad({x}, (1, {n}), value=1)",
        "{x}.flip({d})",
        "{x}.roll({n}, {d})",
        "{x}.repeat_interleave(2, {d})",
        "{x}.tril({n})",
        "{x}.index_select({d}, torch.arange(9) * 5 % {x}.shape[{d}])",
        "{x}.gather({d}, {y}.detach().abs().long() % {x}.shape[{d}])",
        "{x}[{y}.detach().flatten()[:5].long()]",
        "{x}.scatter_add({d}, {y}.detach().abs().long() % {x}.shape[{d}], {z})",
        "{x}.flatten()[{y}.detach().flatten()[:1].long() % {x}.numel()]",
        "{x}.index_select({d}, torch.zeros(5, dtype=torch.int64))",
        "{x}.index_select({d}, torch.arange({x}.shape[{d}]).flip(0))",
        "{x}.gather({d}, {y}.argmax({d}, True))",
        "{x}.slice_scatter({y}.narrow({d}, 0, 1), {d}, -1)",
        "{x}.repeat([2] * {x}.ndim)",
        "{x}.diag_embed()",
        "F.pad({x}, (2, 1), 'reflect')",
        "F.pad({x}, (0, 1, 1, 0), 'replicate')",
        "torch.zeros_like({x})",
        "torch.full({x}.shape, {n}, dtype={x}.dtype)",
    )


def write(scope):
    return "!" + scope.pick(
        "{x}[{key}] = {y}[{key}].clone()",
        "{x}[{key}] = {n}",
        "{x}[{key}] += {y}[{key}].clamp(max=1)",
        "{x}[1:] = {y}[:-1] * 1",
        "{x}.copy_({y}.transpose({d}, {e}) + 1)",
        "{x}.add_({y}.clamp(max=2))",
        "{x}.neg_()",
        "{x}.sub_({x}.amax({d}, True))",
        "{x}[torch.tensor([0, -1])] = {y}[:2] + 1",
        "{x}.index_add_({d}, torch.arange({x}.shape[{d}]) // 2, {y}.clamp(max=1))",
        "{x}.masked_fill_({y} > 1, {n})",
        "{x}.copy_({y}.flip({d}))",
        "{x}.copy_({y}.roll(1, {d}))",
        "{x}.diagonal(0, {d}, {e}).fill_({n})",
        "{x}.scatter_({d}, {y}.argmin({d}, True), {n})",
        "{x}[{key}].index_fill_(0, torch.tensor([0]), {n})",
        "torch.maximum({x}, {y}.expand_as({x}), out={x})",
        "for at in range(min(len({x}) - 1, 10)): {x}[at + 1] = {x}[at] - 1",
    )


def control(scope):
    return "!" + scope.pick(
        "if ({x} > 1).any(): {y} = {y} + 1",
        "k = k + int(({x} > 0).sum()) % 2",
        "for _ in range(k): {x} = {x}.roll(1, {d}) + {y}",
        "{x}.numpy()[...] = 1",
    )


def exact_arithmetic(scope):
    return scope.pick(
        "{x} + {y}",
        "{x} - {n}",
        "({x} * {y}).clamp(-9, 9)",
        "{x} // {n}",
        "{x} % ({y}.abs() + 1)",
        "torch.div({x}, {y}, rounding_mode='trunc')",
        "torch.maximum({x}, {y})",
        "torch.where({x} > {y}, {x}, {z})",
        "({x} <= {n}) ^ ({y} != 0)",
        "{x}.abs()",
        "{x}.relu()",
        "({x} / 4).round()",
        "({x}.float().abs() + 1).sqrt().floor()",
        "{x}.nan_to_num().clamp(-9, 9).to({y}.dtype)",
        "{x}.to(torch.bfloat16).float()",
        "{x} >> 1",
        "{x}.long() // ({y}.long().abs() % 3 + 1)",
        "torch.ones_like({x}, dtype=torch.int64)",
        "{x} + torch.arange({x}.shape[-1])",
        "{x} * (torch.rand({x}.shape) < 0.5)",
    )


def exact_reduction(scope):
    return scope.pick(
        "{x}.clamp(-9, 9).sum({d}, {keep}) % 7",
        "{x}.clamp(-9, 9).sum(({d}, {e}), {keep}) % 7",
        "{x}.clamp(-9, 9).sum() % 7",
        "{x}.amax({d}, {keep})",
        "{x} - {x}.amin({d}, True)",
        "{x}.argmax({d}, {keep}) % 7",
        "{x}.max({d}).values",
        "{x}.any({d})",
        "{x}.amax({d}, True) - {y}.amin({e}, True)",
        "{x}.sort({d}).values",
        "F.max_pool1d({x}.float(), 3, 2, 1)",
        "{x}.sign().prod({d})",
        "{x}.sign().cumsum({d}) % 5",
        "({x}.sign().float() @ {y}.sign().float().mT) % 5",
    )


def exact_complex(scope):
    """The results are real views of complex memory, which other statements may read and write."""
    z, w = "torch.complex({x}.float(), {y}.float())", "({z} * (1 - 2j))"
    return scope.pick(
        f"torch.view_as_real({z} * {w}).clamp_(-9, 9)",
        f"({z} - {w}.conj())[{{key}}].imag",
        f"torch.view_as_real({z}.transpose({{d}}, {{e}}) + 1j)",
        f"torch.where({{x}} > 0, {z}, {w}).flip({{d}}).real",
        f"torch.view_as_real(torch.cat([{z}, {w}], {{d}}))",
        f"{z}.index_select({{d}}, torch.arange(3) % {{x}}.shape[{{d}}]).real",
        "({x}.sign() * 1j + {y}.sign()).sum({d}).imag % 7",
        "(({x}.sign() + 1j) @ ({y}.sign() * 1j).mT).real % 5",
        f"{z} == {w}",
        "(torch.view_as_complex({x}) * 1j).real",
        "!torch.view_as_complex({x}).mul_(1j)",
        "!torch.view_as_complex({x})[{key}] = {n} - 1j",
        "!torch.view_as_complex({x}).copy_(torch.view_as_complex({y}).conj())",
    )


def masked_index(scope):
    return scope.pick(
        "{x}.flatten()[torch.where((i := {y}.long()) >= 0, i.clamp(max={x}.numel() - 1), 0)]",
        "{x}.flatten()[(i := {y}.long()).masked_fill((i < 0) | (i >= {x}.numel()), 0)]",
        "{x}.flatten()[(i := {y}.long()) * ((i >= 0) & (i <= 3))]",
        "{x}.flatten()[{y}.long() & 3]",
    )


def smooth_complex(scope):
    z = "torch.complex({x}.sin(), {y}.cos())"
    return scope.pick(
        f"({z} + 2).abs()",
        f"({z} + 2).angle()",
        f"torch.view_as_real({z}.exp() / ({z} - 3j))",
        f"torch.view_as_real(({z} + 2).log() * ({z} + 2).sqrt())",
        f"(({z} + 2) ** {{n}}).imag / 9",
        "torch.polar({x}, {y}).mean({d}).real",
        f"torch.view_as_real(torch.fft.fft({z}, dim={{d}}, norm='ortho'))",
        "torch.fft.ifft({x}, 4 * abs({n}), {d}).imag",
        "torch.fft.irfft(torch.fft.rfft({x}, dim={d}) * 1j, {x}.shape[{d}], {d})",
    )


def smooth_algebra(scope):
    """The matrices are cut from any tensor, and kept far from singular."""
    size = scope.choose.choice((2, 3, 4, 7))
    square = f"{{x}}[..., :{size}, :{size}].sin()"
    regular = f"({square} + 9 * torch.eye({size}, dtype={{x}}.dtype).roll({{n}}, 0))"
    definite = f"({square} @ {square}.mT + torch.eye({size}, dtype={{x}}.dtype))"
    right = f"{{y}}[..., :{size}, :]"
    return scope.pick(
        f"torch.linalg.inv({regular})",
        f"torch.linalg.det({regular} / 9)",
        f"torch.linalg.slogdet({regular})[1]",
        f"torch.linalg.solve({regular}, {right})",
        f"torch.cholesky_solve({right}, torch.linalg.cholesky({definite}))",
        f"torch.linalg.solve_triangular({definite}, {right}, upper={{keep}})",
    )


def smooth_arithmetic(scope):
    return scope.pick(
        "{x} + {y}",
        "{x} * {y}.tanh()",
        "{x} / ({y} * {y} + ({n}) ** 2)",
        "{x}.sin()",
        "{x}.sigmoid()",
        "({x} * {x} + 1).log()",
        "({x}.cos() + 2) ** -1.5",
        "F.gelu({x})",
        "F.silu({x}) * k",
        "F.dropout({x}, 0.3)",
    )


def smooth_reduction(scope):
    return scope.pick(
        "{x}.mean({d}, {keep})",
        "{x}.mean()",
        "{x} - {x}.mean(({d}, {e}), True)",
        "{x}.softmax({d})",
        "{x}.logsumexp({d}, {keep})",
        "F.layer_norm({x}, {x}.shape[{d} :], eps=0.1)",
        "({x} * {y}).mean({d}) + {z}.mean({d})",
        "({x} @ {y}.mT / {x}.shape[-1]).tanh()",
    )


def smooth_write(scope):
    return "!" + scope.pick(
        "{x}[{key}] = {y}[{key}].sin()",
        "{x}[{key}] *= {n}",
        "{x}.add_({y}.clone())",
        "{x}.detach()[{key}].mul_(0.5)",
        "{x}.tanh_()",
        "{x}.index_add_({d}, torch.arange({x}.shape[{d}]) // 2, {y}.sin())",
        "{x}.detach().numpy()[...] = 0.5",
    )


def smooth_control(scope):
    return scope.pick(
        "!if {x}.sum() > 0.123: {y} = {y}.cos()",
        "torch.autograd.grad({x}.sin().sum(), {y}, create_graph=True)[0]",
        "torch.autograd.grad({x}.sum(), {y}, retain_graph=True)[0]",
    )


def exact_ordering(scope):
    return scope.pick(
        "{x}.clamp(-9, 9).cumsum({d}) % 7",
        "{x}.sign().flatten().cumsum(0).view({x}.shape) % 7",
        "{x}.sign().cumprod({d})",
        "{x}.cummax({d}).values",
        "{x}.cummin({d}).indices % 7",
        "{x}.argsort({d}, {keep}) % 7",
        "{x}.flatten().sort(0, {keep}).values",
        "{x}.topk(abs({n}), {d}, {keep}).indices % 7",
        "{x}.kthvalue(abs({n}), {d}, {keep}).indices % 7",
        "{x}.median({d}, {keep}).indices % 7",
        "{x}.median()",
        "{x}.mode({d}).values",
        "torch.searchsorted({x}.sort().values, {y}, right={keep}) % 7",
        "torch.bucketize({x}, {y}.flatten().sort().values, right={keep}) % 7",
        "torch.isin({x}, {y}[{key}])",
    )


def exact_counting(scope):
    return scope.pick(
        "{x}.scatter_reduce({d}, {y}.abs().long() % {x}.shape[{d}], {z}, 'amax')",
        "{x}.scatter_reduce({d}, {y}.argsort({d}) // 2, {z}, 'amin', include_self={keep})",
        "{x}.index_reduce({d}, torch.arange({x}.shape[{d}]) // 3, {y}.sign(), 'prod')",
        "{x}.scatter({d}, {y}.argsort({d}), {z})",
        "{x}.new_zeros(3, *{x}.shape[1:]).index_add(0, torch.arange(len({x})) % 3, {x}.sign()) % 7",
        "({x}.flatten().long() % 9).bincount(minlength=k * 4) % 7",
        "{x}.float().histc(5, -3, k) % 7",
        "{x}[{y} > 0]",
        "({x} > {y}).nonzero() % 7",
        "{x}.nonzero_static(size=5) % 7",
        "{x}.unique(return_inverse=True)[{keep}]",
        "{x}.unique_consecutive(return_counts=True, dim={d})[{keep}] % 7",
        "{x}.repeat_interleave({y}.flatten().long() % 3)",
    )


def smooth_scan(scope):
    return scope.pick(
        "{x}.cumsum({d}).sin()",
        "{x}.cos().cumprod({d})",
        "{x}.logcumsumexp({d})",
    )


EXACT = (
    [view] * 3 + [exact_arithmetic] * 4 + [rearrangement, write, exact_reduction] * 2 + [control]
)
SMOOTH = [smooth_arithmetic] * 4 + [view, smooth_reduction, rearrangement, smooth_write] * 2
EXACT += [exact_complex, masked_index, exact_ordering, exact_counting]
SMOOTH += [smooth_control, smooth_complex, smooth_algebra, smooth_scan]
