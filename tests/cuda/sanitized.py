"""What runs under AddressSanitizer: every schedule, attention, and a kernel that must be caught."""

import re

from stridewise.codegen.cuda import modules
from tests.compiled import whole
from tests.cuda import emulator
from tests.cuda.comparing import assert_as_on_cpu
from tests.cuda.test_cuda_attention import blinding, heads, step
from tests.cuda.test_cuda_kernels import CASES


def all_at_once(*arguments):
    """One graph, so that there is one compilation."""
    results = [function(*own) for (function, _, _), own in zip(CASES.values(), arguments)]
    return [x for each in results for x in (each if isinstance(each, tuple) else [each])]


if __name__ == "__main__":
    with emulator.installed():
        assert_as_on_cpu(all_at_once, *[make() for _, make, _ in CASES.values()], exact=True)
        attend = step(blinding(9, 70))
        assert_as_on_cpu(attend, *heads(9, 70, 19, 35, batch=()), callee=attend)
        print("clean", flush=True)
        source_of = modules.source_of
        modules.source_of = lambda kernels: re.sub(r"is_inside \? ", "true ? ", source_of(kernels))
        assert_as_on_cpu(lambda x: x.sum(1), whole(71, 7))
