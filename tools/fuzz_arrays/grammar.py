"""The tables that programs are written from. A new feature is a line in one of them.

`$n` is a hole for integers or bools, `$m` for bools, `$x` for any real values, and `$z` for any
values. In capitals the hole takes an array, and with a `0` after it a scalar. The names of
variables start with the same letters. Floats are rounded, so they go only through continuous
functions, or are compared with THRESHOLD, from which the oracle sees that they keep away. The
exception is `$q`: small multiples of a quarter, which nothing writes to and nothing rounds.
"""

THRESHOLD = 0.3183


def _split(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


DTYPES = {
    "m": ["bool"],
    "n": _split("int8; int16; int32; int32; int64; int64; int64; uint8; uint16; uint32; uint64"),
    "x": ["float16", *["float32"] * 5, *["float64"] * 10],
    "z": ["complex64", "complex128"],
    "q": ["float32", "float64"],
}
SHAPES = _split("n, m; n, m; n, m; n, n; n, n; m, n; n,; n,; m,; n, 1; 2, n, m")
LAYOUTS = [*["C"] * 6, "F", "F", "sliced", "reversed"]
ALIASES = _split("{}; {}[::-1]; {}.T; {}[1:]; {}[..., ::-1]; {}[0]")

WORDS = {
    "axis": _split("0; 0; -1; -1; 1"),
    "over": [
        "",
        "",
        *_split("""
        axis=$axis; axis=$axis; axis=$axis, keepdims=True; axis=(0, -1); keepdims=True; axis=None
        """),
    ],
    "small": _split("1; 2; 3"),
    "integer": [f"np.{name}" for name in DTYPES["n"]],
    "real": _split("np.float32; np.float64; float"),
    "dtype": _split("$integer; $real; $real; bool; np.complex128"),
    "shape": _split("$Z.shape; $Z.shape; len($Z); (len($Z), $small); ($small, $Z.shape[-1])"),
    "compare": _split("<; <=; >; >=; ==; !="),
    "arithmetic": _split("+; -; *"),
    "bitwise": _split("&; |; ^"),
    "ufunc": _split("np.add; np.subtract; np.multiply"),
    "extreme": _split("np.maximum; np.minimum; np.fmax; np.fmin"),
    "smooth": _split("np.sin; np.cos; np.tanh; np.arctan; np.arcsinh; np.fabs; np.deg2rad"),
    "rounding": _split("np.floor; np.ceil; np.rint; np.trunc; np.sign; np.round"),
    "join": _split("np.concatenate; np.stack; np.vstack; np.hstack; np.column_stack"),
    "threshold": [str(THRESHOLD)],
}

CONSTANTS = {
    "m": _split("True; False; np.True_"),
    "n": _split("0; 1; 2; 3; -1; -3; 7; 100; 300; $integer($small); np.int8(-2)"),
    "x": _split("0.5; -1.25; 2.0; 0.1; np.pi; np.float32(1.5); np.float64(0.7)"),
    "z": _split("1j; 0.5 - 2j; np.complex64(1 + 1j)"),
    "q": _split("0.75; -1.5; 2.0"),
}

# `@a`, `@A` and `@a0` are holes of the same kind as the one that is being filled.
VIEWS = _split("""
    @A.T; @A.reshape(-1); @A.ravel(); @A.reshape(-1, 1); @A.reshape(2, -1); np.flip(@A, $axis)
    np.swapaxes(@A, 0, -1); np.moveaxis(@A, 0, -1); np.expand_dims(@A, $axis); np.squeeze(@A)
    np.transpose(@A); np.asarray(@A); np.atleast_2d(@A); @A.view(); np.ascontiguousarray(@A)
    @A.reshape(-1, order='F'); np.array_split(@A, 2)[0]; @A.real
""")
MOVES = _split("""
    @A.copy(); @A.flatten(); np.array(@A); np.copy(@A); np.asfortranarray(@A); np.diagonal(@A)
    np.where($m, @a, @a); np.where($M, @a, @a); $join([@A, @A]); np.concatenate((@A, @A), $axis)
    np.roll(@A, $small, $axis); np.tile(@A, 2); np.repeat(@A, 2, axis=$axis); np.triu(@A)
    np.tril(@A, -1); np.diag(@A); np.pad(@A, 1); np.take(@A, [1, 0, -1], axis=$axis)
    np.broadcast_to(@a, $Z.shape); np.array([@a0, @a0]); np.full($shape, @a0); filled(@A)
    np.zeros_like(@A); np.ones_like(@A); np.stack([row[::-1] for row in @A])
""")
ALGEBRA = _split("""
    @a $arithmetic @a; @A $arithmetic @a; @a $arithmetic @A; @A $arithmetic @A; @A $arithmetic $x
    @A $arithmetic $n; @a0 $arithmetic @a0; $ufunc(@a, @a); -@a; @a ** 2; np.square(@a)
    @A.sum($over); np.sum(@A, $over); np.prod(@A, $over); np.cumsum(@A, axis=$axis); @A.cumsum()
    $ufunc.outer(@A, @A); np.add.reduce(@A); $ufunc.accumulate(@A); np.add.reduceat(@A, [0, 2])
    @A @ @A; @A @ @A.T; np.dot(@A, @A); @A.dot($X); np.outer(@A, @A); np.inner(@A, @A)
    np.tensordot(@A, @A, 1); np.trace(@A); np.diff(@A, axis=$axis); np.sum(@A, where=$M)
    np.einsum('ij,kj->ik', @A, @A); np.einsum('...i,...i', @A, @A); np.einsum('ij->j', @A)
    blend(@a, @a); halves(@A)[0]; sum(row * 2 for row in @A); np.convolve(@A, @A)
""")
ORDER = _split("""
    $extreme(@a, @a); abs(@a); np.abs(@A); @A.max($over); np.min(@A, $over); np.clip(@a, 1, 3)
    $extreme.reduce(@A); $extreme.accumulate(@A); np.sort(@A, axis=$axis)
""")
OWN = {
    "m": _split("""
        $n $compare $n; $N $compare $n; $q $compare $q; $Q $compare $n; $x > $threshold
        $X < $threshold; $m $bitwise $m; ~$M; np.logical_and($n, $m); np.logical_not($n)
        $M.any($over); np.all($N, $over); np.isnan($X); $N.astype(bool); $m0 and $m0; not $m0
    """),
    "n": _split("""
        $n // $n; $n % $n; $n $bitwise $n; $N >> $small; $N << $small; ~$N; np.sign($n); len($Z)
        $N.astype($integer); $Q.astype(np.int32); int($q0); int($n0); np.argmax($Q, axis=$axis)
        $N.argmin(); np.argsort($N, kind='stable'); $M.sum($over); np.count_nonzero($M); $Z.size
        np.arange(len($Z)); np.zeros($shape, $integer); np.mgrid[0:len($Z), 0:3][1]; $N * $m
        $N.sum(dtype=$integer); np.gcd($N, 6); divmod($N, 3)[1]; np.fmod($N, 3)
        max($n0, $n0); $n if $m0 else $n
        np.bincount($N.ravel() % 4, minlength=4); np.histogram($Q, 4, (-4, 4))[0]
    """),
    "x": _split("""
        $smooth($x); $smooth($X); np.exp(-$x ** 2.0); np.sqrt(abs($x) + 1.5); np.log1p(abs($x))
        $x / (abs($x) + 1.5); $n / $small; (abs($x) + 1.5) ** -0.5; np.hypot($x, $x); float($x0)
        $X.mean($over); np.var($X, $over); $X.std(axis=$axis, ddof=1); np.var($Z, ddof=1)
        $X.astype($real); $rounding($q); $q // 0.75; $q % 1.5; abs($z); $Z.imag; np.linalg.norm($Z)
        np.zeros($shape); np.ones($shape, $real); np.eye(len($Z)); np.linspace(0, $x0, len($Z))
        np.logaddexp($x, $x); np.arctan2($x, abs($x) + 1.5); math.sin($x0); np.cov($X)
        min($x0 * 1.5, 0.7) * np.float64(2); $x * 1.5 if $m0 else $x / 2
        np.nansum($X, $over); scipy.special.erf($x); scipy.special.expit($x)
    """),
    "z": _split("""
        $x + 1j * $x; np.conj($z); np.exp(1j * $x); $z / (abs($z) + 1.5); $z / (2 - 1j)
        $Z.mean($over); $Z.astype(np.complex64); np.fft.fft($Z); np.fft.rfft($X, axis=$axis)
    """),
    "q": _split("$q + $q; $q - $q; -$q; abs($q); $q * 2; $Q.max($over); $Q.sum($over); $Q.T"),
}
# What needs values in Python, or has a size that depends on them.
BREAKS = {
    "m": _split("np.isin($N, [1, 2]); str($n0) == '1'"),
    "n": _split("np.unique($N); np.nonzero($M)[0]; len(set($N.ravel().tolist())); len(repr($N))"),
    "x": _split("""
        np.array($X.tolist()); np.vectorize(math.sin)($X); np.apply_along_axis(np.sum, 0, $X)
        np.random.default_rng(1).random($shape); np.frombuffer($X.astype(float).tobytes())
    """),
    "z": _split("pickle.loads(pickle.dumps($Z)); $Z.item(0)"),
    "q": _split("np.unique($Q)"),
}

# `{to}` is an array that may be written, and `{at}` is an index of it.
WRITES = _split("""
    {to}[{at}] = @a; {to}[{at}] = @a; {to}[{at}] = @A; {to}[{at}] = {to}[{other}]
    {to}[{at}] $arithmetic= @a; {to}[{at}] $arithmetic= @a; {to}[{at}] += {to}[{other}]
    {to} $arithmetic= @a; {to} $arithmetic= {to}[::-1]; {to} += {to}.T; {to}[1:] = {to}[:-1]
    {to}[:-1] -= {to}[1:]; {to}[...] = @a; {to} /= 2; {to}.fill(@a0); np.copyto({to}, @a, where=$M)
    {to}[{at}], {to}[{other}] = {to}[{other}], {to}[{at}]; $ufunc(@a, @a, out={to})
    $ufunc({to}[::-1], @a, {to}); np.add({to}, @a, out={to}, where=$M); bump({to}[{at}], @a)
    np.negative({to}[{other}], out={to}[{at}]); np.add.at({to}, [0, 1, 0], @a)
    np.sum(@A, axis=$axis, out={to}); np.matmul(@A, @A, out={to}); np.fill_diagonal({to}, @a0)
""")
INTEGER_WRITES = _split("{to} $bitwise= $n; {to}[{at}] //= $n; {to} %= 5; {to} >>= 1; {to}.sort()")
RAISES = _split("""
    $Z[len($Z)]; $Z[[0, 99]]; $Z[$n0 + 50]; $Z.reshape(7, 11); $Z + np.ones(13); $Z.sum(axis=4)
    $Z @ np.ones(13); $X[:0].max(); np.ones(2, np.uint8) + 300; np.ones(3) & $n; bool($Z); int($N)
    $N ** -1; $N ** ($N - 4); -$M; $Z[0.5]; np.zeros(-$small); len($Z) // 0; $Z.no_such_thing
    np.add($X, 0.5, out=np.ones($shape, int)); np.broadcast_to(1, 3).fill(2); $Z[0, 0, 0, 0, 0]
    np.linalg.inv(np.zeros((2, 2))); assert $m0; if $m0: raise ValueError('out of range')
""")

HELPERS = {
    "blend": "def blend(a, b, weight=2):\n    return a * weight + b",
    "halves": "def halves(a):\n    middle = len(a) // 2\n    return a[:middle], a[middle:]",
    "bump": "def bump(a, by):\n    a += by",
    "filled": "def filled(a):\n    out = np.empty_like(a)\n    out[...] = a\n    return out",
}
