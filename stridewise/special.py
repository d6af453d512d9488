"""Special functions, under the names that SciPy gives them."""

import typing

from stridewise._namespace import offered as _offered
from stridewise.eager import functions
from stridewise.eager.ops.pointwise.special_functions import *

exp2, expm1, log1p = functions.exp2, functions.expm1, functions.log1p
round, sinc, xlogy = functions.round, functions.sinc, functions.xlogy
expit, logit, psi = functions.sigmoid, functions.logit, functions.digamma
gammainc, gammaincc = functions.igamma, functions.igammac
gammaln, multigammaln = functions.lgamma, functions.mvlgamma
logsumexp, softmax, log_softmax = functions.logsumexp, functions.softmax, functions.log_softmax

if not typing.TYPE_CHECKING:
    __all__ = _offered(globals())
