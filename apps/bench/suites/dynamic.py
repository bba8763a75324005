"""Programs that depend on their data, and the standard library, all with no schedule written."""

from __future__ import annotations

import pumice as pu

from ..data_dependent import fourier, loops, recursive_blur, scattering, warp
from ..registry import Case, benchmark


@benchmark("sort")
def sort(target: pu.Target) -> Case:
    """A stable sort of random u32 keys."""
    return scattering.sort_case(1 << (14 if target.is_cpu else 22))


@benchmark("scan")
def scan(target: pu.Target) -> Case:
    """The running sum of a long vector, by `pu.scan`."""
    return scattering.scan_case(1 << (16 if target.is_cpu else 25))


@benchmark("compact")
def compact(target: pu.Target) -> Case:
    """The positive elements of a vector, by `compact`."""
    return scattering.compaction_case(1 << (16 if target.is_cpu else 24), by_hand=False)


@benchmark("compact_by_scan")
def compact_by_scan(target: pu.Target) -> Case:
    """The same, written as a scan and an assigning scatter."""
    return scattering.compaction_case(1 << (16 if target.is_cpu else 24), by_hand=True)


@benchmark("scattered_sum")
def scattered_sum(target: pu.Target) -> Case:
    """Floats added at random places, with the same result on every run."""
    return scattering.scattered_sum_case(*((1 << 16, 1 << 14) if target.is_cpu else (1 << 22, 1 << 20)))


@benchmark("fft_rows")
def fft_rows(target: pu.Target) -> Case:
    """The Fourier transform of each row."""
    return fourier.case((16 if target.is_cpu else 4096, 1024), (1,))


@benchmark("fft_2d")
def fft_2d(target: pu.Target) -> Case:
    """The Fourier transform of a square."""
    return fourier.case((128, 128) if target.is_cpu else (2048, 2048), (0, 1))


@benchmark("fft_frame")
def fft_frame(target: pu.Target) -> Case:
    """The Fourier transform of a video frame, whose sides are products of 2, 3 and 5."""
    return fourier.case((54, 100) if target.is_cpu else (1080, 1920), (0, 1))


@benchmark("fft_prime")
def fft_prime(target: pu.Target) -> Case:
    """The Fourier transform of rows of a prime length."""
    return fourier.case((16, 101) if target.is_cpu else (4096, 1009), (1,))


@benchmark("warp_gradient")
def warp_gradient(target: pu.Target) -> Case:
    """pu.grad of a bilinear warp of a video frame, by the frame and by the warp."""
    return warp.case(54, 96) if target.is_cpu else warp.case(1080, 1920)


@benchmark("warp_gradient_atomic")
def warp_gradient_atomic(target: pu.Target) -> Case:
    """The same with float atomics, as PyTorch uses, so its sums may differ from run to run."""
    return warp.with_atomics(warp_gradient(target))


@benchmark("mandelbrot")
def mandelbrot(target: pu.Target) -> Case:
    """A loop at each pixel that ends when the point escapes."""
    return loops.mandelbrot_case(*((135, 240, 100) if target.is_cpu else (2160, 3840, 2000)))


@benchmark("sparse_rows")
def sparse_rows(target: pu.Target) -> Case:
    """A sparse product whose rows have very different lengths."""
    return loops.sparse_case(1 << (12 if target.is_cpu else 20))


@benchmark("jacobi")
def jacobi(target: pu.Target) -> Case:
    """Steps of a stencil, as a fold."""
    return loops.jacobi_case(*((128, 20) if target.is_cpu else (2048, 200)))


@benchmark("recursive_blur")
def blur_by_updates(target: pu.Target) -> Case:
    """An exponential blur of an RGB image, both ways along both axes, as updates along RVars."""
    return recursive_blur.case(*((96, 160) if target.is_cpu else (1536, 2560)), by_scan=False)


@benchmark("recursive_blur_by_scan")
def blur_by_scan(target: pu.Target) -> Case:
    """The same, as four scans of linear maps."""
    return recursive_blur.case(*((96, 160) if target.is_cpu else (1536, 2560)), by_scan=True)
