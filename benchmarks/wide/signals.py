"""Audio and other signals."""

import math

import numpy as np

from benchmarks.wide.program import but_for_near_ties, program


def _signals(random, *shape):
    return [random.normal(*shape)]


def _signals_and_filter(random, channels, length, taps):
    return [random.normal(channels, length), random.normal(taps)]


@program(_signals_and_filter, tiny=(2, 24, 8), usual=(32, 8192, 8192))
def fft_convolution(torch, signals, response):
    size = signals.shape[-1] + response.shape[-1]
    spectrum = torch.fft.rfft(signals, n=size) * torch.fft.rfft(response, n=size)
    return torch.fft.irfft(spectrum, n=size)[:, : signals.shape[-1]]


@program(_signals_and_filter, tiny=(2, 24, 5), usual=(8, 48_000, 63))
def decimation(torch, signals, taps):
    taps = taps * torch.hann_window(taps.shape[0], periodic=False, dtype=taps.dtype)
    return torch.nn.functional.conv1d(signals[:, None], taps[None, None], stride=4)


@program(
    lambda random, *shape: [random.normal(*shape), random.uniform(0, 1, 80, 201)],
    tiny=(2, 900),
    usual=(8, 48_000),
)
def mel_spectrogram(torch, audio, filters):
    window = torch.hann_window(400, dtype=audio.dtype)
    power = torch.stft(audio, 400, 160, window=window, return_complex=True).abs() ** 2
    levels = (filters @ power).clamp(min=1e-10).log10()
    return (torch.maximum(levels, levels.max() - 8) + 4) / 4


@program(_signals, tiny=(2, 16), usual=(32, 8192))
def envelope(torch, signals):
    frequencies = torch.fft.fftfreq(signals.shape[-1], dtype=signals.dtype)
    analytic = torch.fft.ifft(torch.fft.fft(signals) * (1 + frequencies.sign()))
    return analytic.abs()


def _table(random, knots, count):
    places = np.cumsum(random.uniform(0.5, 1.5, knots))
    return [places, random.normal(knots), random.uniform(0, knots, count)]


@program(_table, tiny=(6, 20), usual=(1000, 200_000))
def interpolation(torch, knots, values, x):
    right = torch.searchsorted(knots, x).clamp(1, knots.shape[0] - 1)
    left = right - 1
    share = (x - knots[left]) / (knots[right] - knots[left])
    return torch.lerp(values[left], values[right], share.clamp(0, 1))


@program(_signals, tiny=(6, 3), usual=(300, 256))
def biquad_filter(torch, samples):
    first = second = torch.zeros_like(samples[0])
    filtered = []
    for x in samples:
        y = 0.2 * x + first
        first = 0.4 * x + 0.37 * y + second
        second = 0.2 * x - 0.2 * y
        filtered.append(y)
    return torch.stack(filtered)


@program(_signals, tiny=(60,), usual=(1_000_000,))
def peak_picking(torch, signal):
    middle = signal[1:-1]
    is_peak = (middle > signal[:-2]) & (middle > signal[2:]) & (middle > 1)
    return is_peak.nonzero()[:, 0] + 1, middle[is_peak]


@program(
    lambda random, *shape: [random.uniform(-1, 1, *shape)],
    tiny=(2, 20),
    usual=(16, 48_000),
    measures=(but_for_near_ties,) * 2,
)
def mu_law(torch, audio):
    squeezed = audio.sign() * torch.log1p(255 * audio.abs()) / math.log(256)
    codes = ((squeezed + 1) / 2 * 255 + 0.5).long()
    levels = codes.to(audio.dtype) / 255 * 2 - 1
    return codes, levels.sign() * torch.expm1(levels.abs() * math.log(256)) / 255


@program(_signals, tiny=(2, 32), usual=(64, 8192))
def wavelet_denoising(torch, signals):
    details, root = [], math.sqrt(0.5)
    for _ in range(4):
        even, odd = signals[:, 0::2], signals[:, 1::2]
        details.append(torch.nn.functional.softshrink((even - odd) * root, 0.5))
        signals = (even + odd) * root
    for detail in reversed(details):
        signals = torch.stack([signals + detail, signals - detail], dim=-1).flatten(1) * root
    return signals
