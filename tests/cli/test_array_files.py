"""Arrays and images as people have them."""

import io
from pathlib import Path

import numpy as np
import png
import pumice as pu
import pytest
import tifffile
from PIL import Image
from pumice.apps.cli._arrays import encode_array, read_array
from pumice.runtime.dtypes import from_numpy

RANDOM = np.random.default_rng(0)
RGB, DEEP = RANDOM.integers(0, 256, (6, 7, 3), np.uint8), RANDOM.integers(0, 65536, (6, 7, 4), np.uint16)
GREY, ALPHA = RGB[..., 0], np.full((6, 7, 1), 9, np.uint8)
PLANE, PACKED, PLANAR, ANY = (None, None), (None, None, 3), (3, None, None), (None, None, None)


@pytest.mark.parametrize(
    ("pixels", "name", "dtype", "pattern", "expected"),
    [
        (RGB, "a.png", pu.u8, PACKED, RGB),
        (RGB, "a.BMP", pu.f32, PLANAR, RGB.transpose(2, 0, 1) / 255),
        (RGB, "a.png", pu.f32, (1, *PLANAR), RGB.transpose(2, 0, 1)[None] / 255),
        (RGB, "a.png", pu.f32, PLANE, RGB @ [0.299, 0.587, 0.114] / 255),
        (RGB, "a.png", pu.i32, ANY, RGB),
        (RGB, "a.png", pu.u8, (None, None, 4), np.dstack([RGB, np.full_like(ALPHA, 255)])),
        (np.dstack([RGB, ALPHA]), "a.png", pu.u8, PACKED, RGB),
        (np.dstack([GREY, ALPHA]), "a.png", pu.u8, PLANE, GREY),
        (GREY, "a.png", pu.u16, PACKED, np.dstack([GREY * np.uint16(257)] * 3)),
        (GREY > 99, "a.png", pu.bool_, PLANE, GREY > 99),
        (DEEP[..., 0], "a.png", pu.u16, PLANE, DEEP[..., 0]),
        (DEEP[..., 0], "a.pgm", pu.f32, PLANE, DEEP[..., 0] / 65535),
        (DEEP[..., 0].astype(">u2"), "a.tif", pu.u8, PLANE, np.rint(DEEP[..., 0] / 257)),
        (GREY * np.float32(3.5), "a.tif", pu.f32, PLANE, GREY * 3.5),
    ],
)
def test_images_are_fitted_to_the_input(tmp_path, pixels, name, dtype, pattern, expected):
    Image.fromarray(pixels).save(tmp_path / name)
    result = read_array(tmp_path / name, dtype, pattern)
    assert (result.dtype, result.shape) == (dtype.numpy, expected.shape)
    np.testing.assert_allclose(result, expected, atol=2e-7)


def test_a_palette_is_looked_up_and_a_photo_turned_upright(tmp_path):
    image, orientation = Image.fromarray(GREY % 7), Image.Exif()
    image.putpalette(RGB[0].tobytes())
    orientation[0x0112] = 6
    image.save(tmp_path / "a.png", exif=orientation)
    np.testing.assert_array_equal(read_array(tmp_path / "a.png", pu.u8, PACKED), np.rot90(RGB[0][GREY % 7], -1))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bits_survive_in_png(tmp_path, channels):
    pixels, path = DEEP[..., :channels], tmp_path / "a.png"
    path.write_bytes(encode_array(pixels.transpose(2, 0, 1), path))
    np.testing.assert_array_equal(list(png.Reader(bytes=path.read_bytes()).read()[2]), pixels.reshape(6, -1))
    np.testing.assert_array_equal(read_array(path, pu.u16, ANY), pixels)


FLOATS = RANDOM.normal(size=(6, 7, 3)).astype(np.float32)
WHITE_IS_ZERO, WITH_ALPHA = {"photometric": "miniswhite"}, {"extrasamples": ["unassalpha"]}
TIFF_LAYOUTS = [{}, {"byteorder": ">", "compression": "zlib"}, {"tile": (16, 16)}, {"bigtiff": True, "rowsperstrip": 2}]


@pytest.mark.parametrize("layout", TIFF_LAYOUTS)
@pytest.mark.parametrize("pixels", [RGB, DEEP[..., :3], DEEP, FLOATS, FLOATS.astype(np.float16)])
def test_tiff_keeps_every_sample_however_it_is_laid_out(tmp_path, pixels, layout):
    path, dtype = tmp_path / "a.tif", from_numpy(pixels.dtype)
    for stored, options, expected in [
        (pixels, {"photometric": "rgb"}, pixels),
        (pixels.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, pixels),
        (pixels[..., 0], {}, pixels[..., :1]),
        (pixels, {"photometric": "rgb", "extratags": [(274, "H", 1, 6, True)]}, np.rot90(pixels, -1)),
    ]:
        tifffile.imwrite(path, stored, **options, **layout)
        np.testing.assert_array_equal(read_array(path, dtype, ANY), expected, strict=True)


@pytest.mark.parametrize("layout", TIFF_LAYOUTS)
@pytest.mark.parametrize("pixels", [RGB[..., :2], DEEP[..., :2]])
def test_a_tiff_in_which_white_is_zero_is_inverted(tmp_path, pixels, layout):
    path, dtype = tmp_path / "a.tif", from_numpy(pixels.dtype)
    tifffile.imwrite(path, pixels[..., 0], **WHITE_IS_ZERO, **layout)
    np.testing.assert_array_equal(read_array(path, dtype, PLANE), ~pixels[..., 0])
    tifffile.imwrite(path, pixels, **WHITE_IS_ZERO, **WITH_ALPHA, **layout)
    np.testing.assert_array_equal(read_array(path, dtype, ANY), np.dstack([~pixels[..., 0], pixels[..., 1]]))
    tifffile.imwrite(path, GREY > 99, **WHITE_IS_ZERO, **layout)
    np.testing.assert_array_equal(read_array(path, pu.bool_, PLANE), GREY <= 99)


@pytest.mark.parametrize("suffix", "avif bmp gif jp2 jpg pcx png ppm qoi sgi tga tif webp".split())  # noqa: SIM905
def test_common_formats_give_the_pixels_that_pillow_sees(tmp_path, suffix):
    Image.fromarray(RGB).save(path := tmp_path / f"é %d.{suffix}")
    np.testing.assert_allclose(read_array(path, pu.u8, ANY).astype(int), Image.open(path).convert("RGB"), atol=1)


def test_16_bit_colour_is_never_cut_to_8(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 7 6 65535\n" + DEEP[..., :3].astype(">u2").tobytes())
    np.testing.assert_array_equal(read_array(tmp_path / "a.ppm", pu.u16, PACKED), DEEP[..., :3])
    with pytest.raises(pu.ArgumentError, match="16 bits"):
        encode_array(DEEP[..., :3], Path("a.jpg"))


def test_float_outputs_span_0_to_1_and_clipping_is_reported(capsys):
    data = encode_array(np.float32([[-1, 0, 0.2, 1, 7, np.nan]]), Path("a.png"))
    assert np.asarray(Image.open(io.BytesIO(data))).tolist() == [[0, 0, 51, 255, 255, 0]]
    assert "3 of 6 values" in capsys.readouterr().err
    for array in (np.zeros(5), np.zeros((0, 3)), np.zeros((5, 5, 5)), np.int32([[-1]])):
        with pytest.raises(pu.ArgumentError, match=r"a\.npy"):
            encode_array(array, Path("a.png"))


@pytest.mark.parametrize("array", [np.asfortranarray(GREY / 7), (GREY / 7).astype(">f4"), GREY.astype(np.int64)])
def test_npy_files_convert_where_nothing_is_lost(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read_array(tmp_path / "a.npy", pu.f32, PLANE), array.astype(np.float32))


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([0.5], pu.i32),
        ([-1], pu.u64),
        ([256], pu.u8),
        ([1e300], pu.f32),
        ([2**24 + 1], pu.f32),
        ([1j], pu.f32),
        ([None], pu.f32),
    ],
)
def test_npy_files_that_would_change_are_refused(tmp_path, values, dtype):
    np.save(tmp_path / "a.npy", np.array(values))
    with pytest.raises(pu.PumiceError, match=r"a\.npy"):
        read_array(tmp_path / "a.npy", dtype, (None,))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [("a.png", DEEP), *[(f"a.{suffix}", np.tile(RGB, (9, 9, 1))) for suffix in ("npy", "png", "jpg", "tif", "gif")]],
)
def test_truncated_files_are_refused(tmp_path, name, pixels):
    data, path = encode_array(pixels, tmp_path / name), tmp_path / name
    for length in (0, 7, 20, len(data) // 2):
        path.write_bytes(data[:length])
        with pytest.raises(pu.FormatError, match=name):
            read_array(path, pu.u8, PACKED)


@pytest.mark.parametrize("name", ["a.gif", "a.tga", "a.webp", "a.avif", "a.ico"])
def test_formats_that_cannot_hold_an_image_are_refused(pumice, name):
    np.save("wide.npy", np.ones((1, 70_000), np.float32))
    assert name in pumice(f"run blur.pum img=wide.npy gain=1 -o {name}", status=1).output
    assert not Path(name).exists()


def test_names_may_start_with_a_tilde(pumice):
    np.save("~in.npy", np.ones((2, 3), np.float32))
    pumice("run blur.pum img=~in.npy gain=2 -o ~out.npy")
    np.testing.assert_allclose(np.load("~out.npy"), np.full((2, 3), 2), rtol=1e-6)


def test_sizes_must_fit_the_arrays(pumice):
    np.save("in.npy", np.ones((2, 3), np.float32))
    assert "H is 7, but in.npy has the shape (2, 3)" in pumice("explain blur.pum img=in.npy gain=1 H=7", 2).output
    assert "can't have the shape" in pumice(f"explain blur.pum gain=1 H=0 W={10**20}", 2).output
