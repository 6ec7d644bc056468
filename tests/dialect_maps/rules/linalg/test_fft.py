"""Fourier transforms. The inputs are float64, so that the default tolerances are tight."""

import pytest
import torch
from torch import fft

import fxhlo
from support import assert_matches_eager

NORMS = (None, "ortho", "forward")


def real(*shape):
    return torch.randn(shape, dtype=torch.float64)


def complex_(*shape):
    return torch.randn(shape, dtype=torch.complex128)


def test_one_axis_is_cropped_padded_and_normalised():
    def transforms(x, z):
        calls = [(n, dim, norm) for n, dim, norm in zip((None, 4, 11, 1), (-1, 0, 1, 2), (*NORMS, "backward"))]
        of_real = [f(x, *call) for f in (fft.fft, fft.ifft, fft.rfft, fft.ihfft, fft.irfft) for call in calls]
        return of_real, [f(z, *call) for f in (fft.fft, fft.ifft, fft.irfft, fft.hfft) for call in calls]

    assert_matches_eager(transforms, (real(6, 3, 7), complex_(6, 3, 7)))


def test_several_axes_in_any_order():
    def transforms(x, z):
        calls = [(None, None, None), ((3, -1), (2, 0), "ortho"), ((5, 2, 7), None, "forward")]
        of_real = [f(x, *call) for f in (fft.fftn, fft.ifftn, fft.rfftn, fft.ihfftn) for call in calls]
        of_complex = [f(z, *call) for f in (fft.fftn, fft.ifftn, fft.irfftn, fft.hfftn) for call in calls]
        return of_real, of_complex, fft.rfft2(x), fft.hfft2(z), fft.fftshift(x), fft.ifftshift(z, 1)

    assert_matches_eager(transforms, (real(2, 3, 4, 5), complex_(2, 3, 4, 5)))


def test_dynamic_lengths_and_batches():
    def transforms(x):
        half = fft.rfft(x, dim=1, norm="ortho")
        restored = fft.irfft(half, n=x.shape[1], dim=1, norm="ortho")
        return half, restored, fft.ifftn(x, dim=(1, 2)), fft.rfft(x, n=8), fft.fftshift(x, 1)

    calls = [(real(batch, length, 3),) for batch, length in ((2, 6), (3, 13), (2, 700))]
    assert_matches_eager(transforms, *calls, dynamic_shapes=[{0: "batch", 1: "length"}])


def test_a_dynamic_transform_in_float32_is_correctly_rounded():
    program = fxhlo.export(lambda x: fft.fft(x), (torch.randn(8),), dynamic_shapes=[{0: "length"}])
    x = torch.randn(20011)
    torch.testing.assert_close(program(x), fft.fft(x.double()).cfloat())


def test_integers_are_promoted_and_frequencies_listed():
    assert_matches_eager(lambda x: (fft.fft(x), fft.irfft(x), fft.fftfreq(5, 0.5), fft.rfftfreq(6)), (torch.arange(5),))


@pytest.mark.filterwarnings("ignore:A window was not provided")
def test_short_time_transforms():
    def transforms(x, window):
        spectrum = torch.stft(x, 16, 4, 12, window, normalized=True, return_complex=True)
        plain = torch.stft(x[0], 9, 3, center=False, onesided=False, return_complex=True)
        return (
            spectrum,
            plain,
            torch.stft(x, 16, 5, 12, window, center=False, align_to_window=True, return_complex=True),
            torch.istft(spectrum, 16, 4, 12, window, normalized=True),
            torch.istft(spectrum, 16, 4, 12, window, length=30),
            torch.istft(plain, 9, 3, center=False, onesided=False, return_complex=True),
        )

    window = torch.hamming_window(12, dtype=torch.float64)
    assert_matches_eager(transforms, (real(2, 40), window))
    calls = [(real(2, 40), window), (real(3, 123), window)]
    assert_matches_eager(transforms, *calls, dynamic_shapes=[{0: "batch", 1: "length"}, None])
