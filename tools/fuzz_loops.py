"""Python loops for the fuzzer, of the kinds that are rolled.

A loop has a state `p`, an older state `q`, a table `s` with a row for each trip, and a list `o`.
Its body is drawn from the ordinary statements, and what they give is folded back into the state.
"""

import re

from tools import fuzz_statements as statements
from tools.fuzz_statements import ERRORS, Scope

TRIPS = (8, 10, 11, 12, 12, 13, 14, 16, 17, 20, 24, 40)
LARGEST_STATE = 3000
ATTEMPTS = 6

EXACT_BODY = [statements.view, statements.exact_arithmetic] * 3 + [
    *(statements.rearrangement, statements.write, statements.exact_reduction),
    *(statements.exact_complex, statements.masked_index, statements.exact_ordering),
]
SMOOTH_BODY = [statements.view, statements.smooth_arithmetic] * 2 + [
    *(statements.rearrangement, statements.smooth_reduction, statements.smooth_complex),
    *(statements.smooth_algebra, statements.smooth_scan),
]
# `t` stays within the table.
HEADERS = (
    *[("for t in range(1, {trips} + 1):",)] * 6,
    ("for t in range({trips}, 0, -1):",),
    ("for t in range(1, {trips} + 1, 1 + ({trips} > 16)):",),
    ("for t in range(1, {trips} + 3 - k):",),
    *[("for u in range(9):", "for t in range(1, min({trips}, 10) + 1):")] * 3,
    ("for t in range(1, min({trips}, 12) + 1):", "for u in range(2):"),
    ("for u in range(2):", "for t in range(1 + u, {trips} + 1):"),
)
# What a trip reads of the table. The last ones have sizes that follow the trip.
READS = (
    *("s[t]", "s[t - 1]", "s[-t]") * 3,
    *("s[t // 2]", "s[t : t + 2].amax(0)"),
    *("s.flatten()[t : t + p.numel()].view(p.shape)", "s[:t].amax(0)", "s[t:].flip(0)[0]"),
)
# `w` is the new value, with the shape of the state.
REBINDINGS = (
    *("p = w", "p = w", "p, q = w, p", "p, q = q, w", "p = w.flip(-1) if t % 2 else w"),
    "p = w; s = torch.cat([s, w[None]])",
)
WRITES = (
    *("p.copy_(w)", "q.copy_(w); p, q = q, p", "p[..., 1:] = w[..., :-1]", "s[t] = w"),
    *("s[t + 1] = w; p = s[t]", "s[t:] = w", "s[:t] = w; p = w", "p[..., t % len(p.T)] = t % 3"),
)
# What an outer loop does after its inner one.
SEQUELS = ("", "p = p.flip(-1)", "s[0] = p", "s[1:] = s[:-1].clone()", "q = s[1] + 0", "p.copy_(q)")
COLLECTIONS = ("o.append(w)", "o.append(p)", "o += [w] * (t % 5 == 2)", "o.append(w.amax())", "")
RESULTS = ("p", "s", "torch.stack(o)", "torch.stack(o, -1)", "torch.cat(o[::-1])", "o[len(o) // 2]")


class Body(Scope):
    numbers = (*Scope.numbers, "(t + 1)", "(t % 2 + 2)")
    prefix = "w"


def add_loop(scope, exact):
    """Append the lines of a loop that runs, if one is found. Returns the names of its results."""
    for _ in range(ATTEMPTS):
        values = dict(scope.values)
        try:
            lines = _renamed(_loop(scope, exact), len(scope.lines))
            exec("\n".join(lines), values)
        except ERRORS:
            continue
        # What is local to a trip may have other sizes when a later call makes other trips.
        scope.values |= {x: value for x, value in values.items() if x[0] not in "wi"}
        results = [f"v{len(scope.lines)}", f"p{len(scope.lines)}"]
        scope.lines += lines
        return results
    return []


def _renamed(lines, number):
    return [re.sub(r"(?<![\w.'])([pqso])(?![\w'=])", rf"\g<1>{number}", line) for line in lines]


def _loop(scope, exact):
    choose, trips = scope.choose, scope.choose.choice(TRIPS)
    writes = choose.random() < 0.45
    before = _preamble(scope, exact, trips)
    body = _body(scope, exact, before, copies=writes and not exact)
    body += [choose.choice(WRITES if writes else REBINDINGS), choose.choice(COLLECTIONS)]
    headers = [each.format(trips=trips) for each in choose.choice(HEADERS)]
    result = choose.choice(RESULTS if body[-1] else RESULTS[:2])
    return [
        *before,
        *["    " * depth + header for depth, header in enumerate(headers)],
        *["    " * len(headers) + line for line in body if line],
        *["    " + line for line in [choose.choice(SEQUELS)] if line and len(headers) > 1],
        f"v{len(scope.lines)} = {result}",
    ]


def _preamble(scope, exact, trips):
    """The state may be one of the program's own tensors, and the table a view of one."""
    choose, x = scope.choose, scope.tensor()
    tensor = scope.values[x]
    own = x if exact and choose.random() < 0.6 else f"{x}.clone()"
    long = [dim for dim, size in enumerate(tensor.shape) if size >= trips + 2]
    if long and tensor.ndim > 1 and tensor.numel() <= 8 * LARGEST_STATE:
        lines = [f"s = {own}.movedim({choose.choice(long)}, 0)", "p = s[0].clone()"]
    else:
        is_fit = tensor.ndim and tensor.numel() <= LARGEST_STATE
        state = own if is_fit else f"{own}.flatten()[:{choose.choice((1, 7, 40, 1100))}]"
        rows = f"torch.arange({trips + 2}).view(-1, *[1] * p.ndim) % 5"
        lines = [f"p = {state}", f"s = (p + {rows}).to(p.dtype)"]
    return [*lines, "q = p.flip(0)", "o = []"]


def _body(scope, exact, before, copies):
    """With `copies`, the tape saves nothing that a later trip writes."""
    choose, values = scope.choose, {**scope.values, "t": 2}
    exec("\n".join(before), values)
    shared = {name: values[name] for name in ("k", "t", "p", "q", "s", scope.tensor())}
    body, clone = Body(choose, shared, 4 * LARGEST_STATE), ".clone()" * copies
    for text in ("q", choose.choice(READS).replace(".amax", f"{clone}.amax"), "p"):
        body.try_statement(lambda _, text=text: text + clone)
    for name in "pqs":
        del body.values[name]
    for _ in range(choose.choice((0, 1, 1, 1, 2, 2, 3))):
        body.try_statement(choose.choice(EXACT_BODY if exact else SMOOTH_BODY))
    last = body.names()[-1]
    if body.values[last].shape != values["p"].shape:
        copies_of = f"{last}.flatten().repeat(p.numel() // {last}.numel() + 1)"
        last = f"{copies_of}[: p.numel()].view(p.shape)"
    other = choose.choice(("(w2 + w1)", "(w2 + w1)", "(w2 + w0)", "(w0 + w1)", "w2", "w1"))
    number = choose.choice(("1", "1", "t", "k", "t + k"))
    # Whole numbers stay small, and roundings die away.
    if exact:
        fold = f"(({last}.nan_to_num().clamp(-9, 9) + {other} + {number}) % 7).to(p.dtype)"
    else:
        fold = f"0.4 * {other} + 0.1 * ({last} + {number}).sin()"
    return [*body.lines, f"w = {fold}"]
