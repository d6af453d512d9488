import stridewise as torch
from stridewise.testing import assert_close


def share_of_total(x):
    powers = x.exp()
    return powers / powers.sum()


def exponentials(report):
    return sum(kernel.loops.count("exp(") for kernel in report.kernels)


def test_a_large_value_is_computed_again_instead_of_stored():
    x = torch.linspace(-1, 1, 1 << 19)
    assert exponentials(torch.explain(share_of_total)(x)) == 2
    assert_close(torch.compile(share_of_total)(x), share_of_total(x))


def test_a_value_that_fits_the_cache_is_stored():
    assert exponentials(torch.explain(share_of_total)(torch.linspace(-1, 1, 1 << 17))) == 1


def test_the_steps_of_a_stencil_are_not_inlined_into_each_other():
    def smooth(u):
        for _ in range(3):
            u = (u[:-2] + u[1:-1] + u[2:]).tanh()
        return u

    report = torch.explain(smooth)(torch.linspace(-1, 1, 1 << 19))
    assert [kernel.loops.count("tanh(") for kernel in report.kernels] == [1, 1, 1]


def test_the_report_shows_the_loops_that_were_fused():
    passes = torch.explain(share_of_total)(torch.linspace(-1, 1, 1 << 19)).passes[-4:]
    counts = [(each.name, each.text.count("exp(")) for each in passes]
    assert counts == [("lower", 1), ("fuse", 1), ("rematerialize", 2), ("fuse", 2)]
