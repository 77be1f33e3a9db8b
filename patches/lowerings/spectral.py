"""Routes to ATen for Fourier transforms, whose own routes compare lengths or take their values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from shapetrace.compat.ops import BUILTINS, builtin
from shapetrace.dims import Dim, eq, gt, lt, maximum, minimum
from shapetrace.meta import as_size, known, lowering, meta_of, require, require_rank, require_shape, wrap_axis
from shapetrace.meta.context import copied_only_if, simplify
from shapetrace.meta.tensor import as_dim
from shapetrace.patches.support.arguments import is_list, listed
from shapetrace.patches.support.spellings import within
from shapetrace.patches.support.windows import covered_sizes, require_filled, window_counts

_NONE, _BY_ROOT, _BY_COUNT = range(3)


@lowering(torch.fft.fftfreq)
def lower_fftfreq(n: Any, d: Any = 1.0, *, dtype: Any = None, **options: Any) -> torch.Tensor:
    """Torch takes the length as a plain number."""
    return torch.arange(n, dtype=dtype or torch.get_default_dtype(), **options)


@lowering(torch.fft.rfftfreq)
def lower_rfftfreq(n: Any, d: Any = 1.0, **options: Any) -> torch.Tensor:
    return lower_fftfreq(n // 2 + 1, d, **options)


def _fitted(input: torch.Tensor, lengths: Sequence[Any], axes: Sequence[int], name: str) -> torch.Tensor:
    """Cut or pad the input to the transform's lengths, in one op. Torch asks which of the two it is."""
    extras: dict[int, Dim] = {}
    for place, (length, axis) in enumerate(zip(lengths, axes), 1):
        axis, wanted = wrap_axis(axis, input.ndim), as_dim(length)
        if wanted != -1:
            halved = name.startswith(("irfft", "hfft")) and place == len(axes)  # these take one side of a spectrum
            extras[axis] = (wanted // 2 + 1 if halved else wanted) - meta_of(input).shape[axis]
    if all(known(gt(extra, 0)) or known(lt(extra, 0)) or known(eq(extra, 0)) for extra in extras.values()):
        return input
    pad = [side for axis in reversed(range(input.ndim)) for side in (0, as_size(extras.get(axis, 0)))]
    fitted = F.pad(input, pad)
    copied_only_if(simplify(minimum(1, maximum(0, *extras.values()))), fitted, input)
    return fitted


def _transform(name: str, input: torch.Tensor, lengths: Sequence[Any], axes: Sequence[int], *args: Any) -> Any:
    """Call a transform on its fitted input, with the copies alive that torch's own route holds."""
    takes_real = name in ("fft", "ifft") or name.startswith(("rfft", "ihfft"))
    if not takes_real and input.dtype in (torch.float32, torch.float64):
        input = input.to(input.dtype.to_complex())
    fitted = _fitted(input, lengths, axes, name)
    if name[-1] not in "2n":
        del input  # only the routes for several axes hold on to it
    return getattr(torch.fft, name)(fitted, *args)


def _lower_transforms(name: str) -> None:
    @lowering(getattr(torch.fft, name))
    def lower_one(input: torch.Tensor, n: Any = None, dim: int = -1, norm: Any = None) -> Any:
        if not isinstance(n, (int, torch.SymInt, type(None))) or not input.ndim:
            return NotImplemented
        return _transform(name, input, [] if n is None else [n], [dim], n, dim, norm)

    for suffix, default in (("2", (-2, -1)), ("n", None)):
        _lower_several(name + suffix, default)


def _lower_several(name: str, default: Any) -> None:
    @lowering(getattr(torch.fft, name))
    def lower_several(input: torch.Tensor, s: Any = None, dim: Any = default, norm: Any = None) -> Any:
        if s is None:
            return _transform(name, input, [], [], s, dim, norm)
        if not is_list(s) or not input.ndim or not all(isinstance(each, (int, torch.SymInt)) for each in s):
            return NotImplemented
        axes = range(-len(s), 0) if dim is None else listed(dim)
        return _transform(name, input, s, axes, s, dim, norm) if len(axes) == len(s) else NotImplemented


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _lower_transforms(_name)


def _frame(n_fft: int, hop_length: Any, win_length: Any, window: Any) -> tuple[int, int]:
    """Check the options of a short-time transform, and give the hop and the window's length."""
    hop = n_fft // 4 if hop_length is None else hop_length
    width = n_fft if win_length is None else win_length
    require(hop > 0, "needs a hop length of at least 1, got {}", hop)
    require(0 < width <= n_fft, "needs a window length from 1 to {}, got {}", n_fft, width)
    if window is not None:
        require_shape(meta_of(window), (width,), "a window")
    return hop, width


@lowering(*within(BUILTINS, "stft"))
def lower_stft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    """Torch's route reads every size as a plain number. The signal is already padded here."""
    meta = meta_of(input)
    complex_input = meta.dtype.is_complex or (window is not None and window.is_complex())
    if align_to_window or (return_complex is None and not complex_input) or (complex_input and onesided):
        return NotImplemented
    require_rank((1, 2), input=meta)
    require(meta.dtype.is_floating_point or meta.dtype.is_complex, "needs a float signal, got {}", meta.dtype)
    hop, width = _frame(n_fft, hop_length, win_length, window)
    window_counts(meta.shape[-1:], (n_fft,), (hop,), (0,), (1,))
    if width < n_fft:
        padded = (input if window is None else window).new_zeros(n_fft)
        middle = padded.narrow(0, (n_fft - width) // 2, width)
        middle.fill_(1) if window is None else middle.copy_(window)
        window = padded
    # ``unfold`` is the view that torch takes with ``as_strided``, whose backward would pin the sizes.
    frames = (input.unsqueeze(0) if meta.ndim == 1 else input).unfold(1, n_fft, hop)
    frames = frames if window is None else frames * window
    normalization = _BY_ROOT if normalized else _NONE
    if complex_input:
        output = builtin("_fft_c2c")(frames, [2], normalization, True)
    else:
        output = builtin("_fft_r2c")(frames, [2], normalization, onesided is not False)
    output = output.transpose(1, 2)
    output = output.squeeze(0) if meta.ndim == 1 else output
    return torch.view_as_real(output) if return_complex is False else output


@lowering(torch.istft)
def lower_istft(
    input: torch.Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Any = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """Torch's route reads every size as a plain number, and the window's values too."""
    meta = meta_of(input)
    require_rank((2, 3), input=meta)
    require(meta.dtype.is_complex, "needs a complex input, got {}", meta.dtype)
    require_filled(meta.shape, "sizes")
    hop, width = _frame(n_fft, hop_length, win_length, window)
    require(hop <= width, "needs a hop length of at most the window's {}, got {}", width, hop)
    bins, count = meta.shape[-2:]
    onesided = bins != n_fft if onesided is None else onesided
    wanted = n_fft // 2 + 1 if onesided else n_fft
    require(eq(bins, wanted), "needs {} frequencies, got {}", wanted, bins)
    require(not (onesided and return_complex), "cannot give a complex signal from a one-sided input")
    if window is None:
        window = input.new_ones(width, dtype=meta.dtype.to_real())
    if width < n_fft:
        window = F.pad(window, ((n_fft - width) // 2, (n_fft - width + 1) // 2))
    frames = (input.unsqueeze(0) if meta.ndim == 2 else input).transpose(1, 2)
    normalization = _BY_ROOT if normalized else _BY_COUNT
    if return_complex:
        frames = builtin("_fft_c2c")(frames, [2], normalization, False)
    else:
        frames = builtin("_fft_c2r")(frames if onesided else frames[..., : n_fft // 2 + 1], [2], normalization, n_fft)
    total = as_size(covered_sizes((count,), (n_fft,), (hop,), (0,), (1,))[0])
    overlap = torch.ops.aten.unfold_backward
    signal = overlap(frames * window.view(1, 1, n_fft), (frames.shape[0], total), 1, n_fft, hop)
    envelope = overlap(window.pow(2).expand(1, as_size(count), n_fft), (1, total), 1, n_fft, hop)
    start = n_fft // 2 if center else 0
    end = total - start if length is None else start + length
    signal = signal[:, start:end] / envelope[:, start:end]
    signal = signal.squeeze(0) if meta.ndim == 2 else signal
    return signal if length is None else F.pad(signal, (0, length - signal.shape[-1]))
