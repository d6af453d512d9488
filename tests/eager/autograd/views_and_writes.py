"""The steps of random programs. They work on the tensors of any library with our interface."""


def dim(x, n):
    return n % max(x.ndim, 1)


def length(x, n):
    return x.shape[dim(x, n)] if x.ndim else 1


def along(x, n, item):
    return (*[slice(None)] * dim(x, n), item)


# Each takes a tensor and three small integers, from which it makes mostly valid arguments.
VIEWS = {
    "select": lambda x, a, b, c: x[along(x, a, b % (length(x, a) + 1) - 1)],
    "slice": lambda x, a, b, c: x[along(x, a, slice(b % 2, None, c % 3 + 1))],
    "narrow": lambda x, a, b, c: x.narrow(dim(x, a), b % 2, max(length(x, a) - 1, 0)),
    "transpose": lambda x, a, b, c: x.transpose(dim(x, a), dim(x, b)),
    "unsqueeze": lambda x, a, b, c: x.unsqueeze(a % (x.ndim + 1)),
    "squeeze": lambda x, a, b, c: x.squeeze(),
    "view": lambda x, a, b, c: x.view([(-1,), (2, -1), (-1, 3), (2, -1, 2)][a % 4]),
    "reshape": lambda x, a, b, c: x.reshape([(-1,), (2, -1), (-1, 3), (2, -1, 2)][a % 4]),
    "flatten": lambda x, a, b, c: x.flatten(dim(x, a)),
    "diagonal": lambda x, a, b, c: x.diagonal(c % 3 - 1, dim(x, a), dim(x, a + 1)),
    "windows": lambda x, a, b, c: x.unfold(dim(x, a), b % 2 + 1, c % 2 + 2),
    "strided": lambda x, a, b, c: x.as_strided((2, 2), (a % 3, b % 3), c % 3),
    "backwards": lambda x, a, b, c: x.as_strided(x.shape[::-1], x.stride()[::-1]),
    "contiguous": lambda x, a, b, c: x.contiguous(),
    "clone": lambda x, a, b, c: x.clone(),
    "detach": lambda x, a, b, c: x.detach(),
    "sin": lambda x, a, b, c: x.sin(),
    "exp": lambda x, a, b, c: (x / 9).exp(),
    "shift": lambda x, a, b, c: x + 1,
    "expand": lambda x, a, b, c: x.unsqueeze(dim(x, a)).expand(
        *x.shape[: dim(x, a)], 2, *x.shape[dim(x, a) :]
    ),
    "unfold": lambda x, a, b, c: x.unfold(dim(x, a), 2, 1),
}
WRITES = {
    "fill": lambda x, y: x.fill_(2),
    "zero": lambda x, y: x.zero_(),
    "scale": lambda x, y: x.mul_(0.5),
    "copy": lambda x, y: x.copy_(y),
    "assign": lambda x, y: x.__setitem__(..., y),
    "assign_sum": lambda x, y: x.__setitem__(0, y.sum()),
    "add": lambda x, y: x.add_(y),
    "add_scaled": lambda x, y: x.add_(y, alpha=2),
    "multiply": lambda x, y: x.mul_(y),
    "scatter": lambda x, y: x.numel() and x.__setitem__([0], y.sum()),
    "mask": lambda x, y: x.masked_fill_(y > 0.5, 3),
    "sin": lambda x, y: x.sin_(),
    "tanh": lambda x, y: x.tanh_(),
    "square": lambda x, y: x.mul_(x),
    "divide": lambda x, y: x.div_(y * y + 1),
    "turn": lambda x, y: x.transpose_(0, -1),
    "relu": lambda x, y: x.relu_(),
}
