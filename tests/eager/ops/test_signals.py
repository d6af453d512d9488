"""Windows, spectrograms and low-rank factors."""

import pytest

import stridewise as torch
from tests.compiled import assert_compiles, noise
from tests.eager.ops.parity import assert_parity, assert_same_derivatives, cases

HANN = "window=torch.hann_window(8, dtype=torch.float64)"


@pytest.mark.parametrize("name", ["hann", "hamming", "blackman", "bartlett", "kaiser"])
def test_windows(name):
    call = f"torch.{name}_window"
    assert_parity(f"[{call}(n, periodic) for n in (0, 1, 2, 7, 8) for periodic in (True, False)]")
    assert_parity(f"{call}(5, dtype=torch.float64, requires_grad=True)")
    assert_parity(f"{call}(-1)")
    assert_parity(f"{call}(3, dtype=torch.int64)")


@cases("""
    bartlett(
    blackman(
    cosine(
    exponential(tau=2.5,
    gaussian(std=1.5,
    general_cosine(a=[0.4, 0.3, 0.2],
    general_hamming(alpha=0.7,
    hamming(
    hann(
    kaiser(beta=4.0,
    nuttall(
""")
def test_windows_under_scipys_names(source):
    call = f"torch.signal.windows.{source}"
    assert_parity(f"[{call} M=n, sym=sym) for n in (0, 1, 2, 7, 8) for sym in (True, False)]")
    assert_parity(f"{call} M=-1)")
    assert_parity(f"{call} M=3, dtype=torch.float16)")


@cases(f"""
    [torch.signal.windows.exponential(n, center=2.0, sym=False) for n in (1, 6)]
    torch.hamming_window(6, False, 0.3, 0.2), torch.kaiser_window(6, True, 3.0)
    torch.stft(numbers(30), 8, {HANN}, return_complex=True)
    numbers(2, 30).stft(11, 3, 8, {HANN}, normalized=True, return_complex=False)
    torch.stft(numbers(2, 30), 8, center=False, onesided=False, return_complex=True)
    torch.stft(numbers(30), 12, 2, 8, center=False, return_complex=True, align_to_window=True)
    torch.stft(complexes(30), 8, 3, 5)
    torch.stft(numbers(30), 8, window=complexes(8))
    [torch.stft(complexes(9), 8, pad_mode=m) for m in ("constant", "replicate", "circular")]
    torch.stft(numbers(30), 8)
    torch.stft(complexes(4), 8)
    torch.stft(complexes(30), 8, onesided=True)
    torch.stft(complexes(30), 8, window=numbers(7))
    torch.stft(complexes(2, 2, 30), 8)
    torch.istft(complexes(5, 9), 8, {HANN})
    complexes(2, 6, 9).istft(11, 3, 8, {HANN}, normalized=True, length=20).contiguous()
    torch.istft(complexes(8, 9), 8, 3, center=False, length=50)
    torch.istft(complexes(8, 9), 8, 8, window=complexes(8), return_complex=True)
    torch.istft(complexes(5, 9), 8, 8, {HANN})
    torch.istft(complexes(4, 9), 8)
    torch.istft(numbers(5, 9), 8)
""")
def test_spectrograms(source):
    assert_parity(source)


@cases(f"""
    x = numbers(2, 20); torch.stft(x, 8, 3, {HANN}, return_complex=True)
    x = numbers(8); torch.stft(numbers(20), 8, window=x, return_complex=True)
    x = complexes(2, 5, 6); torch.istft(x, 8, 3, {HANN})
    x = numbers(8); torch.istft(complexes(5, 6), 8, window=x)
    x = numbers(6, 3); torch.svd_lowrank(x, 3)[1]
    x = numbers(2, 3); torch._softmax_backward_data(x * x, x, 1, x.dtype)
""")
def test_derivatives(source):
    assert_same_derivatives(source)


def round_trip(signal):
    window = torch.hann_window(16)
    spectra = torch.stft(signal, 16, 5, window=window, return_complex=True)
    return torch.istft(spectra, 16, 5, window=window, length=signal.shape[-1])


def test_a_round_trip_gives_the_signal_back():
    signals = noise(3, 50)
    torch.testing.assert_close(round_trip(signals), signals)
    torch.testing.assert_close(torch.vmap(round_trip)(signals), signals)
    assert_compiles(round_trip, signals)


@pytest.mark.parametrize("shape", [(20, 9), (2, 9, 20)])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_low_rank_factors_recover_a_matrix_of_that_rank(shape, dtype):
    torch.manual_seed(0)
    matrix = torch.randn(*shape[:-1], 3, dtype=dtype) @ torch.randn(3, shape[-1], dtype=dtype)
    u, s, v = torch.svd_lowrank(matrix, 3)
    torch.testing.assert_close(u * s.unsqueeze(-2) @ v.mH, matrix)
    u, s, v = torch.pca_lowrank(matrix + 5)
    assert s.shape[-1] == 6
    torch.testing.assert_close(u * s.unsqueeze(-2) @ v.mH, matrix - matrix.mean(-2, keepdim=True))
