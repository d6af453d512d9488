"""What functions use, and how it changes. See `templates` for the notation.

`$it` is the subject, wherever it is kept, and `$new` makes another. `$twin` starts out equal to
it. `$id` keeps the names of two subjects apart. A change is made between calls or in the function,
and `$then` stands for what follows it there: some calls, or the use.

Tensor expressions and constants are few, so that most kernels have been compiled before. Nothing
that rounds may feed a comparison, or a sum that cancels.
"""
# ruff: noqa: E501

from typing import NamedTuple

WORDS = {
    "small": "`2|3`",
    "number": """
        4* `2|3|2.0|0.5`
        2* `0|0.0|-0.0|False|1|1.0|True`
        `float('nan')|float('inf')|-1|2**53 + 1`
        2* np.`float64(2)|float64(0.5)|float32(0.5)|int64(2)|bool_(True)|float64(-0.0)|float16(2)`
        torch.tensor(`2.0|0.5|2`)
        0.4* `Fraction(1, 2)|Fraction(2)|Level.LOW|subclass(float)(2)|2j`
    """,
    "item": "6* $small\n$number",
    "items": "`$item, $item|$item, $item, $item|$item,`",
    "key": "`'a'|'b'|'c'`",
    "operand": "2* \nx *",
    "tensor": "4* batch(`0|1`)\n2* batch().requires_grad_()\n`batch().double()|batch()[0]`",
    "context": """
        3* torch.`no_grad()|enable_grad()|inference_mode()|inference_mode(False)`
        3* torch.autocast('cpu', `dtype=torch.bfloat16|dtype=torch.float16|enabled=False`)
        `contextlib.nullcontext()|contextlib.suppress(KeyError)|Untracked()`
    """,
    "size": """
        8* `len(x)|x.shape[0]|x.size(0)|x.numel()|x.mT.shape[-1]|len(x[1:])`
        4* ($size `+|-|*|//|%` `1|2|3|-2|7`)
        (`9|-7|len(x)` `-|//|%` $size)
        `min|max`($size, `7|$limit`)
        `-$size|abs($size - 7)|divmod($size, 3)[1]|int($size / 2)|math.ceil($size * 0.4)|round($size / 4)`
        0.5* `sum|max|math.prod`(`x.shape|[$size, 2]`)
        0.5* `identity($size)|Plain($size).a|[$size][0]|{'a': $size}['a']|(lambda a=$size: a)()`
    """,
    "limit": "`4|6|7|9`",
    "test": """
        4* $size `<|>=|==|!=` $limit
        `$size|$size % 2|$size in (4, 7)|x.shape == (7, 2)|x.shape[:1] < (7,)|$size / 2 > 3.5`
        0.5* $used
    """,
    # Each of these shows the value of a size to C code.
    "used": """
        `len(range($size))|len([0] * $size)|len('abcdefghi'[:$size])|[*range(40)][$size]`
        `range(0, $size, 4).stop|sum(at for at in range(1, $size, 4))|len(range(9, $size, -2))`
        `len(str($size))|len(f"{x.shape}")|int('%d' % $size)|($size).bit_length()|hash($size)`
        `{7: 3}.get($size, 2)|$size in {4, 7}|len({x.shape, (7, 2)})|[$size, 7].count(7)`
        `sorted([$size, 7])[0]|max(map(len, [x]))|sum(a for a in x.shape)|max(*x.shape, 7)`
        `float(np.sqrt(len(x)))|int(np.prod(x.shape))|$size ** 0.5|sum([$size * 0.1, 0.2, 0.3])`
        `len|int|float|bool|operator.index`(Quantity($size))
        `Record($size) == Record(7)|Pair($size, 1) < (7, 1)|KeyError($size).args[0]`
        len(`set|subclass(set)|Counter`(each.shape for each in (x, x[:7])))
        `extended|list`(map(`math.prod|max`, (each.shape for each in [x])))[0]
        `next(enumerate('a', $size))[0]|functools.reduce(operator.mul, x.shape)|next(late($size))`
    """,
    "resized": """
        `x.mean(0)|x.cumsum(0)|x.flip(0)|x.roll(7, 0)|x @ x.mT|x.mT.reshape(-1)|x.squeeze() + 1`
        `x[1:] - x[:-1]|torch.cat([x, x[:7]])|F.pad(x, (0, 0, 0, -len(x) % 4))|x.chunk(3)|x.split(4)`
        `torch.arange|torch.ones|x.new_zeros|torch.rand|torch.tensor`($size)
        `torch.tensor|torch.as_tensor|x.new_tensor`(`[$size, 2]|x.shape|[[$size / 2]]|($size, True)`)`| + 1|.add_(1)|.sum().item()`
        `x[torch.tensor([$size])]|torch.tensor($size * 20, dtype=torch.int8)`
        [x[at : at + 4].sum(0) for at in range(`0|1|$size`, $size, `4|5|-3|$limit`)]
    """,
    "entry": "`2|x + 1|x|$size|(x.shape, 2)`",
    "effect": "3* pass\n`log$id.append(len(x))|total$id.add_(1)|out.append(torch.rand(2))`",
    "layer": """
        4* `Scale|Shifted|Averaging|subclass(Scale)`()
        `nn.Linear|Residual|subclass(nn.Linear)`(2, 2).double()
        2* Wide()
        0.5* nn.Sequential(Scale(), `nn.ReLU()|nn.Dropout(0.5)|nn.Identity()`)
        ? `Rebinding()|nn.BatchNorm1d(2).double()`
    """,
    "model": "12* Scale()\n$layer",
    "rate": """
        5* `0.1|0.05|0.025`
        2* np.`float64(0.1)|float64(0.05)|float32(0.1)`
        0.5* torch.tensor(0.1, dtype=torch.float64)
        0.5* `0|0.0|-0.0|False|np.int64(0)|Fraction(1, 8)`
    """,
    "half": "4* 0.5\nnp.`float64|float32`(0.5)",
    "variant": "6* identity\n3* subclass\n`halving|keeping`\n? counting",
    "group": "$it.param_groups[0]",
    "parameter": "next(model$id.parameters())",
    "parameters": """
        8* model$id.parameters()
        `[{'params': model$id.parameters()}]|model$id.named_parameters()`
        [{'params': model$id.parameters()}, {'params': [weight()], 'lr': 0.5}]
    """,
    "optimizer": """
        4* $variant(optim.SGD)($parameters, $rate`||, weight_decay=$half|, maximize=True`)
        2* $variant(optim.SGD)($parameters, $rate, $half`||, nesterov=True|, dampening=$half`)
        2* $variant(optim.`Adam|AdamW`)($parameters, $rate`|||, betas=($half, 0.75)|, amsgrad=True`)
        0.5* $variant(optim.RMSprop)($parameters, $rate`||, momentum=$half|, centered=True`)
        0.5* $variant(optim.Adagrad)($parameters, $rate`|, lr_decay=$half`)
        0.3* $variant(optim.Adadelta)($parameters, $rate`|, rho=$half`)
        0.3* optim.`Adam|RMSprop|Adagrad`($parameters, $rate, `eps=$half|foreach=True|maximize=True`)
        Descent($parameters, $rate)
    """,
    "scheduler": """
        3* LambdaLR($it, lambda epoch: `0.9**epoch|np.cos(epoch / 40)|1 / (1 + epoch)`)
        `StepLR($it, 3, $half)|MultiStepLR($it, [4, 9], $half)|ExponentialLR($it, $half)`
        `CosineAnnealingLR|CosineAnnealingWarmRestarts|PolynomialLR`($it, 9)
        `LinearLR($it)|ConstantLR($it)|MultiplicativeLR($it, lambda epoch: 0.9)`
        0.5* OneCycleLR($it, 0.1, 99, cycle_momentum=False)
        ? OneCycleLR($it, 0.1, 99)
        0.3* SequentialLR($it, [lr_scheduler.LinearLR($it), lr_scheduler.StepLR($it, 2)], [5])
        0.3* ChainedScheduler([lr_scheduler.LinearLR($it), lr_scheduler.StepLR($it, 2)])
    """,
    "clear": """
        6* $it.zero_grad()
        `$it.zero_grad(set_to_none=False)|model$id.zero_grad()|$parameter.grad = None`
    """,
    "backward": "loss = model$id(x.double())`.sum()|.sum()|.square().mean()`; loss.backward()",
    "clip": """
        2* for p in model$id.parameters(): p.grad.data = p.grad.data.clamp(-1, 1)
        for p in model$id.parameters(): `p.grad = p.grad.clamp|p.grad.data.clamp_`(-1, 1)
        nn.utils.`clip_grad_value_|clip_grad_norm_`(model$id.parameters(), 1)
    """,
    "update": """
        8* $it.step()
        2* $clip; $it.step()
        saved = $group['lr']; $group['lr'] = saved * $half; $it.step(); $group['lr'] = saved
        0.5* $group['lr'] = $rate; $it.step()
        0.5* $it.step(); with torch.no_grad(): $parameter.clamp_(-1, 1)
    """,
}


class Subject(NamedTuple):
    weight: float
    new: str
    changes: str  # Besides being replaced by a new one, which can happen to any subject.
    uses: str = ""  # Statements, which append what they find to `out`.
    numbers: str = ""  # Expressions, which are returned or used as an operand.
    before: str = ""  # Run once, before the subject is made.
    after: str = ""  # Run once, after it is in its place.
    routine: str = ""  # Run before every call.
    resizes: float = 0.05  # The chance that `x` then has other rows on each call.
    is_changing: bool = False  # Whether each call finds another size or number in it.


NUMBER = Subject(
    5,
    "$number",
    "$it = `-$it|$it + 1|$it * 1.0|$twin`",
    numbers="""
        6* $it
        `$it + 1|-$it|$it * $twin|float($it)|int($it)|abs($it)|round($it)|max($it, 1)`
        `2 if $it else 3|$it > 1|$it == $twin|$it != $it|$it in (0, 2)|$it or 3`
        `math.copysign(2, $it)|math.isnan($it)|isinstance($it, int)|type($it) is float`
        ? `np.sqrt(abs($it))|np.maximum($it, 1)`
    """,
    uses="""
        3* out.append(`x / $it|x + $it|$it * x|x.long() * $it`)
        out.append(`torch.full((2,), $it)|torch.tensor($it)|x.add(x, alpha=$it)|x.clamp(max=$it)`)
        out.append(`f"{$it}"|f"{$it:.1f}"|str($it)|repr($it)|'%s' % $it`)
        try: out.append(1 / $it); except ZeroDivisionError: out.append(-x)
        0.5* if not $it: raise ValueError; out.append(-x)
        0.5* try: assert $it; except AssertionError: out.append(0); finally: out.append(-x)
    """,
)

OPTION = Subject(
    1.5,
    """
    `'sum'|'mean'|'none'|None`
    Mode.`FAST|EXACT`
    `torch.float32|torch.float64|torch.Size([2, 3])|slice(1)|slice(2)|range(2)|b'sum'|...`
    """,
    "$it = $twin",
    numbers="`$it == 'sum'|$it is None|$it is Mode.FAST|$it == $twin|isinstance($it, str)`",
    uses="""
        out.append(`$it|f"{$it}"|{'sum': 2, Mode.FAST: 3}.get($it)`)
        out.append(x.to($it) if isinstance($it, torch.dtype) else -x)
        out.append(x[$it] if isinstance($it, slice) else -x)
        out.append(F.l1_loss(x, -x, reduction=$it) if isinstance($it, str) else -x)
        match $it:; >case 'sum' | Mode.FAST: out.append(-x); >case None: out.append(1)
    """,
)

SEQUENCE = Subject(
    3,
    "5* [$items]\n($items)\n0.5* `deque|subclass(list)`([$items])",
    """
    3* if not isinstance($it, tuple): $it.`append($item)|insert(0, $item)|reverse()|clear()`
    2* if $it and not isinstance($it, tuple): `$it[0] = $item|$it[-1] = $item|$it.pop()`
    $it = `tuple|list`($it)
    $twin = $it
    """,
    numbers="""
        3* `$it[0]|$it[-1]|len($it)|2 if $it else 3|2 in $it|$it.count(2)`
        2* `sum($it)|max($it, default=1)|sorted($it)[0]|any($it)|math.prod($it)`
        `$it == $twin|$it is $twin|$it == [2, 3]|$it < $twin`
        `sum(a * b for a, b in zip($it, $twin))|sum(map(abs, $it))|next(reversed($it))`
    """,
    uses="""
        for each in $it: out.append($operand each)
        first, *rest = $it; out.append(`rest|x * first`)
        out.append(`$it|list($it)|[*enumerate($it)]|f"{$it}"|torch.tensor($it)`)
        match $it:; >case [a, b]: out.append(a); >case [a, *_]: out.append(-x)
        try: out.append($it[2]); except IndexError: out.append(-x)
        $it.append(2); out.append(len($twin)); $it.pop()
        0.5* $it.append(`2|x + 1`)
    """,
)

MAPPING = Subject(
    3,
    """
    3* `dict|dict|OrderedDict`(a=$item, b=$item)
    `defaultdict(int, a=$item)|subclass(dict)(a=$item)|{'a': $item, 1: 2}|{'a': $item, True: 2}`
    """,
    """
    4* $it[$key] = $item
    2* `$it.pop($key, None)|$it.clear()|$it['a'] = $it.pop('a', 2)`
    if isinstance($it, OrderedDict) and 'a' in $it: $it.move_to_end('a')
    if isinstance($it, defaultdict): $it.default_factory = float
    $twin = $it
    """,
    numbers="""
        3* `$it['a']|$it.get($key, 1)|len($it)|$key in $it|2 if $it else 3`
        `sum($it.values())|next(iter($it.values()))|$it == $twin|$it is $twin`
        (lambda a=1, **rest: a)(**$it)
    """,
    uses="""
        for key, each in $it.items(): out.append((key, $operand each))
        out.append(`$it|list($it)|{**$it}|$it.copy()|f"{$it}"|'{a}'.format_map($it)`)
        match $it:; >case {'c': c}: out.append(c); >case {'a': 2}: out.append(-x)
        try: out.append($it[$key]); except KeyError: out.append(-x)
        $it['d'] = 2; out.append(len($twin)); del $it['d']
        0.5* out.append($it.setdefault('c', 2))
        0.5* with replaced($it, 'a', 3): out.append($twin['a'])
        0.5* $it['last'] = x + 1
    """,
)

SET = Subject(
    1,
    "3* {$key, $key}\n{$small, `1|1.0|True`}",
    "2* $it.`add($key)|discard($key)|clear()`\n$twin = $it",
    numbers="`len($it)|$key in $it|$it == $twin|$it is $twin|len($it & $twin)|2 if $it else 3`",
    uses="""
        out.append(`sorted($it, key=str)|$it|frozenset($it)`)
        2* $it.add('d'); out.append($operand len($twin)); $it.discard('d')
    """,
)

OBJECT = Subject(
    3,
    "`SimpleNamespace(a=$item)|Record($item)|Plain($item)|Slotted($item)|Quantity($small)`",
    """
    4* $it.`a|a|b` = $small
    with contextlib.suppress(AttributeError): del $it.b
    $twin = $it
    0.5* with mock.patch.object(`Plain|Record`, 'b', property(constant(5)), create=True): $then
    """,
    numbers="""
        3* `$it == $twin|$it != $twin|$it is $twin|$it in [$twin]|2 if $it else 3`
        `hasattr($it, 'b')|getattr($it, 'b', 1)|isinstance($it, Plain)`
        float($it) if isinstance($it, Quantity) else $it.a
    """,
    uses="""
        out.append(`$it|$it.a|type($it).__name__`)
        out.append(f"{$it}" if isinstance($it, (SimpleNamespace, Record, Quantity)) else 0)
        match $it:; >case object(b=b): out.append(b); >case object(a=2): out.append(-x)
        try: out.append($it.b); except AttributeError: out.append(-x)
        saved = $it.a; $it.a = 5; out.append($operand $twin.a); $it.a = saved
        ? out.append(`copy.copy($it)|dataclasses.replace($it)|dict(vars($it))`)
        0.5* `$it.a += 1|$it.b = x + 1`
    """,
)

TENSOR = Subject(
    4,
    "8* $tensor\nnn.Parameter(batch())\n? batch().as_subclass(Tagged)",
    """
    2* `$it.data.add_(1)|$it.detach().mul_(2)|$it.data = $it.data + 1`
    $it.data = `x.detach().to($it.dtype)|$it.data.double()|$it.data[:1]`; $it.grad = None
    if $it.is_leaf: $it.requires_grad`_(True)|_(False)| = True`
    2* $it.grad = `None|torch.ones_like($it)|torch.full_like($it, 3)`
    2* $it = `x|x.detach()|x.detach()[0]|$twin|$twin.detach()`
    $it.gain = $small
    ? $it.detach().numpy()[...] = 2
    0.5* if $it.requires_grad: $it.register_hook(lambda grad: grad * 2)
    """,
    numbers="""
        `$it is x|$it is $twin|$it.ndim|len($it)|$it.requires_grad|$it.grad is None|$it.is_leaf`
        0.5* `$it.gain if 'gain' in $it.__dict__ else 1|getattr($it, 'gain', 1)|$it._version`
        ? `$it.sum().item()|2 if $it.sum() > 4 else 3`
    """,
    uses="""
        3* out.append(`x * $it|x * $it|$it.relu()|$it.data + 1`)
        2* out.append(`$it|$it.detach()|$it.data|$it[0]|$it.grad|$it.to(torch.float32)`)
        2* `$it.data|$it.detach()`.add_(1); out.append(`x|$twin` + 1)
        with torch.no_grad(): $it.copy_($it + 1); out.append(x + 1)
        $it.data = $it.data + 1
        if $it.grad is not None: $it.grad.data = $it.grad.data * 0.5
        $it.grad = `None|$it.detach() + 1`
        if $it.requires_grad: `(x * $it).sum().backward()|out += torch.autograd.grad($it.sum(), $it)`
        saved = $it.requires_grad; $it.requires_grad_(False); out.append(x * $it); $it.requires_grad_(saved)
        0.5* y = x + 1; y.gain = 2; out += [y, y]
        0.5* $it.requires_grad_(`True|False`); out.append(x * $it)
        0.5* out.append(Doubled.apply($it))
    """,
)

CONTEXT = Subject(
    2,
    "$context",
    "$it = $twin",
    before="weight$id = nn.Parameter(batch().mT)",
    uses="""
        3* with $it: out.append(x `@ weight$id|@ weight$id|* weight$id[:, 0]`)
        with $it: out.append((torch.is_grad_enabled(), torch.is_autocast_enabled('cpu'), x + 1))
        0.5* with $it, $twin: out.append(x @ weight$id)
    """,
)

CALLABLE = Subject(
    2,
    """
    2* `(lambda x: -x)|(lambda x, k=2: x * k)|identity|decorated(torch.relu)`
    2* `torch.relu|torch.neg|F.relu|torch.Tensor.relu|operator.neg|nn.ReLU()`
    `partial(torch.mul, other=$small)|partial(F.leaky_relu, negative_slope=0.5)`
    `torch.no_grad()|torch.autocast('cpu')|compile`(lambda x: x * 2)
    ? `operator.methodcaller('relu')|functools.cache(lambda x: -x)|torch.func.vmap(torch.neg)`
    """,
    """
    if isinstance($it, partial): $it.keywords.update(dict.fromkeys($it.keywords, 3))
    with mock.patch.object(torch.Tensor, `'relu'|'__neg__'`, lambda x: x + 1): $then
    with mock.patch.object(`F|torch`, 'relu', lambda x, inplace=False: x + 1): $then
    with mock.patch.object(nn.ReLU, 'forward', lambda self, x: x + 1): $then
    """,
    uses="5* out.append($it(x))\nout.extend(map($it, [x]))",
)

LIBRARY = Subject(
    2,
    "$small",
    """
    2* with mock.patch.object(torch.Tensor, `'relu'|'__neg__'`, lambda x: x + 1): $then
    2* with mock.patch.object(`F|torch`, 'relu', lambda x, inplace=False: x + 1): $then
    with mock.patch.object(math, 'erf', lambda x: 2): $then
    with mock.patch.dict(globals(), abs=lambda x: 5): $then
    helper$id.__code__ = (lambda a: -a).__code__
    """,
    uses="""
        out += [x.relu(), -x]
        out += [F.relu(x), torch.relu(x)]
        out += [math.erf($it), abs($it), helper$id(x)]
    """,
    before="helper$id = lambda a: a",
)

SETTING = Subject(
    2,
    "`2|3`",
    """
    2* torch.set_default_dtype(torch.`float64|float32`)
    2* torch.set_printoptions(precision=`5|6`)
    torch.`set_grad_enabled|use_deterministic_algorithms`(`False|True`)
    torch.set_float32_matmul_precision(`'high'|'highest'`)
    warnings.simplefilter(`'ignore'|'always'|'error'`)
    0.5* with torch.`device('meta')|autograd.detect_anomaly(check_nan=False)`: $then
    """,
    uses="""
        2* out.append(`torch.ones($it)|torch.tensor(0.5)|x.long() / $it`)
        out.append(torch.`get_default_dtype|is_grad_enabled|is_inference_mode_enabled`())
        out.append(torch.`get_float32_matmul_precision|are_deterministic_algorithms_enabled`())
        0.5* torch.set_printoptions(precision=$it)
        0.5* torch.`set_default_dtype(torch.float64)|set_grad_enabled(False)`; out.append(-x)
        0.5* torch.`use_deterministic_algorithms(True)|set_float32_matmul_precision('medium')`
        0.5* with torch.set_grad_enabled($it == 2): out.append(-x)
        0.5* if $it == 2: warnings.warn('deprecated')
        0.5* out.append(F.mse_loss(x, x[0]))
    """,
)

RANDOMNESS = Subject(
    1.5,
    "3* torch.Generator().manual_seed($small)\nNone\ntorch.default_generator",
    """
    `torch|($it or torch)`.manual_seed($small)
    torch.rand(2, generator=$it)
    saved$id = torch.get_rng_state(); $then; torch.set_rng_state(saved$id)
    """,
    uses="""
        4* out.append(torch.`rand(2|rand(2|randint(9, (2,)|randperm(3`, generator=$it))
        2* out.append(`F.dropout(x, 0.5)|torch.rand_like(x)`)
        torch.rand(2, generator=$it); out.append(-x)
        0.5* ($it or torch).manual_seed(2); out.append(torch.rand(2, generator=$it))
        ? out.append(`torch.initial_seed()|random.random()`)
    """,
)

MODULE = Subject(
    3,
    "$layer",
    """
    3* $it.train(`False|False|True`)
    2* $it.`gain = $small|weight = nn.Parameter(next($it.parameters()).detach() + 1)`
    `$it.requires_grad_(False)|$it.requires_grad_()|$it.zero_grad()`
    next($it.parameters()).data`.mul_(2)| = next($it.parameters()).data * 2`
    $it.load_state_dict({k: v + 1 for k, v in $it.state_dict().items()}`|, assign=True`)
    2* $it.register_buffer('shift', torch.zeros(2).double(), persistent=`True|False`)
    $it.register_forward_hook(lambda module, args, y: -y)
    with $it.register_forward_pre_hook(lambda module, args: -args[0]): $then
    0.3* $it.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,))
    $it.forward = `torch.neg|partial(lambda forward, x: -forward(x), $it.forward)`
    with mock.patch.object(type($it), 'forward', lambda self, x: -x): $then
    if isinstance($it, nn.Sequential): `$it.append(Scale())|$it[0] = Shifted()`
    """,
    uses="""
        8* out.append($it`||.forward`(x.double()))
        $it(x.double()).sum().backward()
        $it.eval(); out.append($it(x.double())); $it.train()
        out.append(`[p * 2 for p in $it.parameters()]|list($it.buffers())|list($it.state_dict())`)
        if 'shift' in $it._buffers: $it.register_buffer('shift', $it.shift, persistent=False)
    """,
)

TRAINING = Subject(
    5,
    "$optimizer",
    """
    6* $group['lr'] = $rate
    2* $group['`weight_decay|weight_decay|momentum|eps`'] = `$half|0.25`
    0.5* $group`['maximize'] = True|['betas'] = ($half, 0.5)`
    $it.load_state_dict($it.state_dict()); $group['lr'] = $rate
    0.5* `$it.state.clear()|$it.param_groups[0] = dict($group, lr=0.01)`
    0.5* for state in $it.state.values(): state.update({k: v * 2 for k, v in state.items()})
    0.5* `$it.add_param_group({'params': [weight()]})|$group['params'] = [weight()]`
    `$it.zero_grad()|$it.step()|$parameter.grad = torch.ones_like($parameter)`
    $parameter.data`.mul_(0.5)| = $parameter.data * 0.5`
    0.5* `model$id.eval()|model$id.gain = 3|$it.factor = 0.25`
    0.5* with $it.register_step_`pre|post`_hook(lambda it, *_: it.zero_grad()): $then
    0.5* with mock.patch.object(`$it|type($it)`, '`step|zero_grad`', lambda *_: None): $then
    """,
    before="model$id = $model",
    uses="""
        6* $clear; $backward; $update; out.append(`loss|loss.detach()|None`)
        2* $backward; $update; $clear
        0.5* $backward; $update
        0.5* out.append($it.step(closure_of($it, model$id, x.double())))
    """,
)

SCHEDULED = TRAINING._replace(
    weight=1.5, after="schedule$id = lr_scheduler.$scheduler", routine="schedule$id.step()"
)

SCHEDULED_INSIDE = SCHEDULED._replace(
    weight=0.3, uses="$clear; $backward; $update; schedule$id.step()", routine=""
)

PLATEAU = TRAINING._replace(
    weight=0.2,
    after="schedule$id = lr_scheduler.ReduceLROnPlateau($it, patience=2, factor=$half)",
    routine="schedule$id.step(1.0)",
)

# The backward pass is outside the function, which does the rest of the step or a part of it.
PART_OF_TRAINING = TRAINING._replace(
    weight=2.5,
    uses="2* $update\n$update; $clear\n$clear\n2* $clip",
    routine="`model$id.zero_grad()|pass`; differentiate([model$id(batch().double())])",
)

LINE_SEARCH = TRAINING._replace(
    weight=0.05,
    new="optim.LBFGS(model$id.parameters(), 0.1, max_iter=1)",
    before="model$id = Scale()",
    changes="$group['lr'] = 0.05",
    uses="out.append($it.step(closure_of($it, model$id, x.double())))",
)

OUTSIDE = Subject(
    1.5,
    "ContextVar('scale'`|, default=2`)",
    """
    3* token$id = $it.set($item); $then; $it.reset(token$id)
    `$it.set($item)|setattr(sys.modules['fuzzed_settings'], 'a', $small)|install_settings($small)`
    `os.environ['FUZZED'] = '3'|os.environ.pop('FUZZED', None)`
    helper$id.`__defaults__ = (3,)|__wrapped__ = lambda a, b=5, c=1: a`
    """,
    before="install_settings(2); os.environ.pop('FUZZED', None); helper$id = lambda a, b=2: a",
    uses="""
        2* out.append($operand $it.get(`|1`))
        2* token = $it.set(`$size|x + 1`); out.append($it.get() * 2); $it.reset(token)
        0.5* $it.set(`2|len(x)`)
        2* import fuzzed_settings; out.append($operand fuzzed_settings.a)
        from fuzzed_settings import a; out.append($operand a)
        out.append($operand int(os.environ.get('FUZZED', '2')))
        out.append($operand inspect.signature(helper$id).parameters['b'].default)
    """,
    resizes=0.3,
)

COPIED = Subject(
    0.7,
    "`Plain|Record|Derived`([$items])",
    "`$it.a.append($item)|$it.a = [$items]|$it.b = $it.a|$it.a = $twin.a`",
    uses="own = copy.`copy|deepcopy|deepcopy`($it); out.append(`own|x * sum(own.a)|own.a is $it.a`)",
    resizes=0.3,
)

FUNCTION = Subject(
    1.5,
    "subclass(`Doubled|Scaled|Scaled|Split|Overwriting|Keeping|Keeping`)",
    "2* $it.factor = $small\n$it.backward = staticmethod(lambda context, grad, *_: -grad)",
    before="leaf$id = weight()",
    uses="""
        2* out.append($it.apply(`x + 1|x * leaf$id`))
        with torch.no_grad(): out.append($it.apply(x * leaf$id))
        2* out += torch.autograd.grad($it.apply(x * leaf$id)[0].sum(), leaf$id)
        $it.apply(x * leaf$id)[0].sum().backward()
        2* a = $it.apply(x * leaf$id)[0]; out += [`a * leaf$id|$it.apply(a * 2)[0]|a.detach()`, `a * 2|a.sum()`]
        a = x * leaf$id; out.append($it.apply(a)[0] * 2); `a.add_(1)|out.append(a)|a.detach().mul_(2)`
    """,
    resizes=0.3,
)

# Results that depend on one another, so that the tape is cut into pieces.
TAPE = Subject(
    1.5,
    "weight()",
    "`$it.grad = None|$it.requires_grad_(False)|$it.data.mul_(2)`",
    uses="""
        a = x * $it; b = a * a; c = a + b; out += [`b, c|a, c|c, b, a|b * 2, c * 2|b * c, a * 2`]
        a, b = (x * $it).unbind(1); out += [`a * b, b * 2|a * 2, b * 2|a * a, a * b, b * b`]
        0.5* a = torch.tensor([1.0, 2.0]); out += [a, a * $it]
        a = (x * $it).tanh(); out += [a, `a * 2|x + $it`]
        a = x * $it; b = x + $it; out += [a * b, `a * 2|b|b * 2, a`]
    """,
    resizes=0.4,
)

SIZE = Subject(
    9,
    "`4|6|9`",
    "$it = `$it + 1|-$it|$it * 1.0|len(x)`",
    numbers="5* $size\n3* $used",
    uses="""
        3* out.append(-x if $test else x + 1)
        out.append(-x if $size `<|==` $it else x + 1)
        2* out.append(x[`$size:|:$size|$size|::$size`]`| + 1`)
        3* out.append($resized)
        out.append(`x.shape|x.stride()|[$size]|{'a': ($size, 1)}|Plain($size)|Pair(x.shape, $size)`)
        if $test: raise ValueError; out.append(-x)
        try: out.append(`x[$size] + 1|x.view(-1, 4) + 1|7 // $size`); except Exception: out.append(0)
        0.5* match x.shape:; >case (7, _): out.append(-x); >case (a, b): out.append(a * b)
        0.5* x.detach()[`:$size|-1|1:`].add_(1)
        0.5* out.append(batch(rows=12)[torch.arange(len(x)) `+|-|*|//|%` $size])
        0.5* out.append(x[(torch.arange(4) - $size).`abs()|clamp(0, 5)|cumsum(0)|neg()`])
    """,
    resizes=1,
)

# A number that is another on each call, wherever it is kept.
CHANGING = Subject(
    3,
    "`0|5|-9|0.5`",
    "$it = `0|-$it|$it * 1.0|$twin`",
    numbers="3* $it\n`$it * $size|$it // 2|$it % -3|max($it, len(x))|$it in {4, 7}|len(str($it))`",
    uses="out.append(-x if $it `>|==|%` `3|7|len(x)` else x + 1)\nout.append(x[:$it] + 1)",
    routine="$it = `$it + 1|$it - 2|random.randint(-2, 9)|len(x)`",
    resizes=0.3,
    is_changing=True,
)

COUNTER = CHANGING._replace(
    uses="""
        3* $it = $it `+ 1|+ 1|- 2|+ 0.5|+ len(x)`; out.append($operand `$it|$size`)
        $it = $it + 1; out.append(-x if $it `% 4|> 6|== 8` else x + 1)
        saved = $it; $it = `len(x)|max(saved, len(x))|$twin + 1|x.shape`; out.append(saved)
    """,
    numbers="",
    routine="",
)

LENGTHS = Subject(
    1.5,
    "[4, 9]",
    "`$it[3:] = [7]|$it.reverse()`\n$twin = $it",  # It is a shape, so it stops growing at four.
    numbers="""
        `$it[0] + max($it)|$it[-1] * sum($it)|math.prod($it)|$size in $it|$it.count(7)`
        `$it == [$size, 7]|$it < $twin|torch.Size($it).numel()|([len(x)] + $it)[2]`
    """,
    uses="out.append(torch.ones($it))\n$it[`0|1`] = $size; out.append($twin[0])",
    routine="$it[:2] = random.randint(5, 8), random.randint(5, 8)",
    resizes=0.5,
    is_changing=True,
)

CACHE = Subject(
    2,
    "batch(rows=`0|1|3`)",
    "$it = `$it[:2]|$it[1:]|$it.double()|x.detach()|$twin`",
    uses="""
        3* $it = torch.cat([$it, x.detach()`|[:1]|[:1]`]); out.append(`$it.sum(0)|len($it)|$it|x @ $it.mT`)
        $it = torch.cat([$it, x.detach()[:1]])[-`6|9`:]; out.append($it + 1)
    """,
    resizes=0.3,
    is_changing=True,
)

LOG = Subject(
    2.5,
    "4* [`|2|2, 3`]\n`subclass(list)()|deque([2], 3)`",
    "2* $twin = $it\n`$it.clear()|$it.append(2)`",
    uses="""
        4* $it.append($entry)
        2* $it.append($entry); `$twin.append($entry)|out.append(len($twin))|out.append($twin[-1])`
        out.append($twin[-1]); $it.append($entry)
        $it.append($entry); `$it.pop(0)|del $it[:-2]|$it.reverse()`
        2* $it[`0|-1`] = $entry; out.append($twin[0])
        `$it.extend([$entry, 2])|$it[:] = [$entry]|$it.insert(0, $it.pop())`
    """,
    resizes=0.5,
)

TABLE = Subject(
    2,
    "`dict|dict|OrderedDict|Counter|subclass(dict)`(a=2, b=3)",
    "2* $twin = $it\n`$it.clear()|$it.pop($key, None)|$it.update(c=2)`",
    uses="""
        2* $it[$key] = $entry; out.append($twin.get($key))
        2* $it[$key] = $it.get($key, 0) + `1|len(x)`; `pass|$twin[$key] = 2|out.append([*$twin.values()])`
        $it[$key] = $it.pop($key, 2); `pass|$twin.pop($key, None)`
        `$it.clear()|pass`; $it.update(`a|c`=$entry)
        0.5* $it[`$size|x.shape`] = 2
    """,
    resizes=0.5,
)

# A direct call runs the graphs before a branch without knowing which way it will go.
VALUE = Subject(
    3,
    "torch.tensor(`2|1`)",
    "3* $it.`neg_()|zero_()|add_(1)|add_(9)`",
    before="log$id = []; total$id = torch.zeros(2)",
    uses="""
        3* $effect; y = x * $it; out.append(-y if `$it > 0|(y[:1] > 0).all()|y.any()` else y + 1); $effect
        $effect; out.append($operand `$it.item()|int($it + 1)|($it * 2).tolist()|[$size, 2, 3][$it]`); $effect
        $effect; out.append(x[`$it|$it + 1|x[:, 0].argsort() * $it|:$it`] + 1); $effect
        $effect; out.append(x.long() // $it); $effect
    """,
    routine="3* pass\nif random.random() < 0.2: $it.neg_()",
    resizes=0.4,
)

SUBJECTS = [each for each in globals().copy().values() if isinstance(each, Subject)]

# What can happen around any function, whatever its subjects.
SURROUNDINGS = """
    3* x = batch(`1|2`)
    x = `batch(rows=4)|batch().requires_grad_()|batch().mT.contiguous().mT|batch(rows=4)[1:]`
    x.data.add_(1)
    with torch.`no_grad()|no_grad()|inference_mode()|autocast('cpu')`: $then
"""
