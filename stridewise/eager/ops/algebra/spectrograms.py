"""The short-time Fourier transform, and its inverse."""

from __future__ import annotations

import warnings

from stridewise.eager.core.declare import operator
from stridewise.eager.hints import Tensor
from stridewise.eager.ops.algebra.fourier import fft, ifft, irfft, rfft
from stridewise.eager.ops.aliasing.complex_numbers import view_as_real
from stridewise.eager.ops.copying.joins import cat
from stridewise.eager.ops.copying.rearranging import constant_pad_nd
from stridewise.eager.ops.neural.windows import OVERLAP_ADD, Window
from stridewise.eager.ops.shared.validation import require, require_inexact

LEAST_COVER = 1e-11  # Where the squared windows add up to less, a sample cannot be recovered.


def _framing(
    name: str, n_fft: int, hop_length: int | None, win_length: int | None
) -> tuple[int, int]:
    hop = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    if hop <= 0 or not 0 < width <= n_fft:
        raise RuntimeError(
            f"{name}() needs hop_length > 0 and 0 < win_length <= n_fft, but got "
            f"hop_length={hop}, win_length={width} and n_fft={n_fft}"
        )
    return hop, width


def _widened_window(
    name: str, window: Tensor | None, width: int, n_fft: int, like: Tensor
) -> Tensor:
    """The window in the middle of `n_fft` samples."""
    if window is None:
        message = f"{name}() was given no window, and a rectangular one leaks between frequencies"
        warnings.warn(message, stacklevel=4)
        window = like.new_ones(width, dtype=like.dtype.to_real())
    if window.shape != (width,):
        raise RuntimeError(f"{name}() needs a window of shape [{width}], not {list(window.shape)}")
    before = (n_fft - width) // 2
    return constant_pad_nd(window, [before, n_fft - width - before])


def _extended(signal: Tensor, margin: int, mode: str) -> Tensor:
    """With `margin` more samples at each end."""
    length = signal.shape[-1]
    if mode == "constant":
        return constant_pad_nd(signal, [margin, margin])
    if margin > {"reflect": length - 1, "circular": length}.get(mode, margin):
        raise RuntimeError(f"stft(): {length} samples are too few for {mode} padding of {margin}")
    if mode == "reflect":
        before, after = (signal.narrow(-1, at, margin).flip(-1) for at in (1, -1 - margin))
    elif mode == "circular":
        before, after = (signal.narrow(-1, at, margin) for at in (length - margin, 0))
    elif mode == "replicate":
        before, after = (signal.narrow(-1, at, 1).expand(-1, margin) for at in (0, -1))
    else:
        raise NotImplementedError(f"Unrecognised padding mode {mode}")
    return cat([before, signal, after], -1)


@operator(out=False)
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    """The spectra of overlapping frames of a signal, as (batch, frequency, frame)."""
    require_inexact("stft", input.dtype)
    if input.ndim not in (1, 2):
        raise RuntimeError(f"stft() needs a 1D or 2D tensor, but got {list(input.shape)}")
    hop, width = _framing("stft", n_fft, hop_length, win_length)
    window = _widened_window("stft", window, width, n_fft, input)
    is_complex = input.is_complex() or window.is_complex()
    if return_complex is None and not is_complex:
        raise RuntimeError("stft() of a real signal needs the argument return_complex")
    if onesided and is_complex:
        raise RuntimeError("stft() cannot be onesided if the signal or the window is complex")
    if center and align_to_window is not None:
        raise RuntimeError("stft(): align_to_window is only for center=False")
    signals = input if input.ndim == 2 else input.unsqueeze(0)
    signals = _extended(signals, n_fft // 2, pad_mode) if center else signals
    if n_fft > signals.shape[-1]:
        raise RuntimeError(f"stft(): n_fft={n_fft} exceeds the {signals.shape[-1]} samples")
    if align_to_window:
        before = (n_fft - width) // 2
        signals = constant_pad_nd(signals, [before, n_fft - width - before])
    transform = fft if is_complex or onesided is False else rfft
    frames = signals.unfold(-1, n_fft, hop) * window
    spectra = transform(frames, norm="ortho" if normalized else None).mT
    spectra = spectra if input.ndim == 2 else spectra.squeeze(0)
    return view_as_real(spectra) if return_complex is False else spectra


def _overlap_added(frames: Tensor, hop: int) -> Tensor:
    """Add up (batch, frame, sample), each frame `hop` samples after the one before."""
    _, count, size = frames.shape
    blocks = -(-size // hop)  # Whole blocks of `hop` samples move together.
    taps = constant_pad_nd(frames, [0, blocks * hop - size]).unflatten(-1, (blocks, hop))
    sliding = Window(dim=-2, length=count + blocks - 1, count=count, size=blocks, stride=1)
    total = OVERLAP_ADD(taps.transpose(1, 2), window=sliding, at=1)
    return total.flatten(1).narrow(1, 0, size + hop * (count - 1))


@operator(out=False)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    """The signal whose `stft` is closest to the input, by least squares."""
    if not input.is_complex() or input.ndim not in (2, 3) or not input.numel():
        raise RuntimeError(
            "istft() needs complex spectra of shape ([batch,] frequency, frame), but got "
            f"{input.dtype.name}{list(input.shape)}"
        )
    hop, width = _framing("istft", n_fft, hop_length, win_length)
    if hop > width:
        raise RuntimeError(f"istft(): hop_length={hop} leaves gaps between windows of {width}")
    window = _widened_window("istft", window, width, n_fft, input)
    frequencies, count = input.shape[-2:]
    onesided = frequencies != n_fft if onesided is None else onesided
    if frequencies != (expected := n_fft // 2 + 1 if onesided else n_fft):
        raise RuntimeError(f"istft() expected {expected} frequencies, but got {frequencies}")
    if onesided if return_complex else window.is_complex():
        raise RuntimeError(
            "istft(): a complex window needs return_complex=True, which needs onesided=False"
        )
    spectra = (input if input.ndim == 3 else input.unsqueeze(0)).mT
    frames = (ifft if return_complex else irfft)(
        spectra, n_fft, norm="ortho" if normalized else None
    )
    total = _overlap_added(frames * window, hop)
    cover = _overlap_added(window.square().expand(1, count, n_fft), hop)
    start = n_fft // 2 if center else 0
    length = total.shape[1] - 2 * start if length is None else length
    total, cover = total[:, start : start + length], cover[:, start : start + length]
    require(cover.abs() >= LEAST_COVER, "istft(): the windows' overlap add is zero at some sample")
    if missing := length - total.shape[1]:
        warnings.warn(f"istft() pads the signal with {missing} zeros to its length", stacklevel=3)
    signals = constant_pad_nd(total / cover, [0, missing])
    return signals if input.ndim == 3 else signals.squeeze(0)
