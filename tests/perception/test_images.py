import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from ropewalk.apps.perception import read_image
from ropewalk.apps.perception.images import resized_sizes
from tests.perception.checkpoints import picture

COLOUR = picture(40, 24)
GREY = COLOUR.convert("L")
PALETTE = COLOUR.quantize(64)
DEEP = np.asarray(GREY).astype(np.uint16) * 257


def saved(folder, image, name, **options):
    image.save(folder / name, **options)
    return np.asarray(read_image(folder / name), int)


@pytest.mark.parametrize(
    ("image", "name", "expected", "tolerance"),
    [
        (GREY, "grey.png", GREY, 0),
        (GREY.convert("1"), "bits.tif", GREY.convert("1"), 0),
        (PALETTE, "palette.png", PALETTE, 0),
        (PALETTE, "palette.gif", PALETTE, 0),
        (Image.fromarray(DEEP), "deep.png", GREY, 0),
        (Image.fromarray(DEEP), "deep.pgm", GREY, 0),
        (Image.fromarray(DEEP.astype(">u2")), "deep.tif", GREY, 0),
        (Image.fromarray(DEEP / np.float32(65535)), "real.tif", GREY, 0),
        (COLOUR.convert("CMYK"), "print.tif", COLOUR, 0),
        (COLOUR.convert("CMYK"), "print.jpg", COLOUR, 12),
        (COLOUR.convert("RGBA"), "opaque.png", COLOUR, 0),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_mode_reads_as_it_looks(tmp_path, image, name, expected, tolerance):
    options = {"quality": 98} if name.endswith("jpg") else {}
    assert abs(saved(tmp_path, image, name, **options) - np.asarray(expected.convert("RGB"))).max() <= tolerance


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "I;16"])
def test_black_ink_on_nothing_is_black_on_white(tmp_path, mode):
    ink = np.asarray(GREY) > 128
    if mode in ("RGBA", "LA"):
        image, options = Image.new(mode, GREY.size), {}
        image.putalpha(Image.fromarray(ink).convert("L"))
    else:
        image, options = Image.fromarray((~ink).astype(np.uint8)).convert(mode), {"transparency": 1}
    assert np.array_equal(saved(tmp_path, image, "ink.png", **options)[..., 1], np.where(ink, 0, 255))


@pytest.mark.parametrize("name", ["photo.png", "photo.tif", "photo.jpg"])
def test_a_photo_is_turned_upright_once(tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = {"quality": 98, "subsampling": 0} if name.endswith("jpg") else {}
    upright = saved(tmp_path, COLOUR.transpose(Image.Transpose.ROTATE_90), name, exif=exif, **options)
    assert abs(upright - np.asarray(COLOUR)).max() <= 12
    with Image.open(tmp_path / name) as image:
        assert np.array_equal(read_image(read_image(image)), upright)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_odd_exif_tag_does_not_matter(tmp_path, orientation):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Make: "abc"})
    COLOUR.save(tmp_path / "sound.png", exif=exif)
    text_for_resolution = exif.tobytes().replace(b"\x01\x0f\0\x02", b"\x01\x1a\0\x02")
    assert text_for_resolution != exif.tobytes()
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "sound.png"))
    assert np.array_equal(saved(tmp_path, COLOUR, "odd.png", exif=text_for_resolution), expected)


def test_a_preview_in_a_tiff_is_not_a_page(tmp_path):
    preview = picture(8, 8)
    preview.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    assert np.array_equal(saved(tmp_path, COLOUR, "scan.tif", save_all=True, append_images=[preview]), COLOUR)


def enormous(path):
    """A PNG whose header claims 400 million pixels."""
    COLOUR.save(path, "PNG")
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 20_000, 20_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def truncated(path, format="PNG"):
    picture(200, 200).save(path, format)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.mkdir(), "directory|denied"),
        (lambda path: path.touch(), "not an image"),
        (lambda path: COLOUR.save(path, "EPS"), "not an image"),
        (truncated, "truncated"),
        (lambda path: truncated(path, "JPEG"), "truncated"),
        (enormous, "over 178,956,970 pixels"),
        (lambda path: picture(20, 20).save(path, "TIFF", save_all=True, append_images=[picture(20, 20)]), "2 pages"),
        (lambda path: Image.new("F", (20, 20), -3).save(path, "TIFF"), "levels run from -3.0"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, write, message):
    write(tmp_path / "file")
    with pytest.raises(ValueError, match=message):
        read_image(tmp_path / "file")


def test_any_size_gives_whole_patches_within_the_limits_or_a_reason():
    random, refused = np.random.default_rng(0), 0
    for height, width in (2 ** random.uniform(3, 13, (500, 2))).astype(int).tolist():
        if min(height, width) < 16 or max(height, width) > 64 * min(height, width):
            with pytest.raises(ValueError, match="under 16 pixels"):
                resized_sizes(height, width, 256, 1024)
            refused += 1
            continue
        rows, cols = resized_sizes(height, width, 256, 1024)[1]
        assert rows % 16 == cols % 16 == 0
        assert 3136 <= rows * cols <= 1_003_520
        assert 16 <= min(rows, cols) <= max(rows, cols) <= 1024
    assert 0 < refused < 500
    with pytest.raises(ValueError, match="over 200 times"):
        resized_sizes(16, 4000, 16, 4096)
    with pytest.raises(ValueError, match="would be enlarged to 160000 x 160000"):
        resized_sizes(100, 100, 160_000, 160_000)
