import io
import os
import struct
import threading
import weakref
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from extract.base.errors import ExtractError
from extract.base.memory import OutOfMemoryError
from extract.base.threads import Budget, read_ahead
from extract.images import decoding, pixels
from extract.images.decoding import ImageError, decode_image, load_image
from extract.images.finding import find_images

PICTURE = np.kron(
    np.array([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [9, 9, 9]]]), np.ones((16, 24, 1))
)
PICTURE = PICTURE.astype(np.uint8)


def decoded(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return np.asarray(decode_image(file, "test"))


def distance(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_applied_once(form, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert (
        distance(decoded(Image.fromarray(np.rot90(PICTURE, turns)), form, exif=exif), PICTURE) < 12
    )


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("tag", [271, 282, 296])
def test_a_mistyped_tag_does_not_spoil_the_orientation(orientation, tag):
    turn = struct.pack("<HHIHH", 0x0112, 3, 1, orientation, 0)
    mistyped = struct.pack("<HHI", tag, 11 if tag == 271 else 2, 1 if tag == 271 else 3) + b"72\0\0"
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turn + mistyped + bytes(4)
    expected = Image.fromarray(PICTURE)
    expected.getexif()[0x0112] = orientation
    file = io.BytesIO()
    Image.fromarray(PICTURE).save(file, "PNG", exif=exif)
    upright = decode_image(file)
    assert distance(upright, ImageOps.exif_transpose(expected)) == 0
    assert distance(decode_image(upright), upright) == 0


def test_broken_exif_is_passed_over():
    assert distance(decoded(Image.fromarray(PICTURE), exif=b"Exif\0\0nonsense"), PICTURE) == 0


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(32896, np.uint16), (32896, np.int32), (0.502, np.float32), (128, np.float32)],
)
def test_deep_grey_keeps_its_tone(value, dtype):
    assert (decoded(Image.fromarray(np.full((4, 4), value, dtype)), "TIFF") == 128).all()


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(("dtype", "form"), [("u2", "PNG"), ("i4", "TIFF"), ("f4", "TIFF")])
def test_few_bits_in_a_deep_file_fill_the_range(bits, dtype, form):
    grey = np.arange(250).reshape(10, 25)
    deep = Image.fromarray((grey * (2**bits - 1) / 255).round().astype(dtype))
    assert distance(decoded(deep, form)[..., 0], grey) == 0


def deep_png(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    colour_type = {3: 2, 4: 6}[values.shape[2]]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 48, 32, 16, colour_type, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def test_twelve_bit_colour_is_brightened_and_a_dark_photograph_is_not():
    assert distance(decode_image(deep_png(16 * PICTURE.astype(int))), PICTURE // 16 * 16) == 0
    assert distance(decoded(Image.fromarray(PICTURE // 16)), PICTURE // 16) == 0


def test_a_dark_drawing_in_sixteen_bits_keeps_its_transparency():
    drawing = np.full((32, 48, 4), 10 * 257)
    drawing[:16, :, 3], drawing[16:, :, 3] = 0, 65535
    assert np.asarray(decode_image(deep_png(drawing)))[[0, -1], 0, 0].tolist() == [255, 10]


def test_a_dark_bitmap_of_sixteen_bits_a_pixel_is_not_brightened():
    header = struct.pack(
        "<IHHIIiiHHII16x3I", 70, 0, 0, 66, 40, 2, 1, 1, 16, 3, 4, 0xF800, 0x7E0, 0x1F
    )
    assert np.max(decode_image(b"BM" + header + struct.pack("<2H", 1, 1))) == 8


@pytest.mark.parametrize(("mode", "form"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF")])
def test_transparency_shows_white_not_the_hidden_colour(mode, form):
    assert (decoded(Image.new(mode, (4, 4)), form) == 255).all()


def test_cmyk():
    assert distance(decoded(Image.fromarray(PICTURE).convert("CMYK"), "JPEG"), PICTURE) < 5


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "CMYK", "L", "I;16", "I", "F"])
def test_converting_in_strips_changes_no_pixel(mode, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (33, 20, 4), np.uint8)
    if mode in ("I;16", "I", "F"):
        rising = noise[..., 0] + np.arange(33)[:, None] ** 2  # so that strips differ in their peak
        image = Image.fromarray(rising.astype({"I;16": "u2", "I": "i4", "F": "f4"}[mode]))
        expected = np.repeat((rising // 16)[..., None], 3, 2)
    else:
        image = Image.fromarray(noise).convert(mode)
        white = Image.new("RGBA", image.size, "white")
        expected = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    monkeypatch.setattr(pixels, "_STRIP_PIXELS", 100)
    assert distance(decode_image(image), expected) == 0


def test_threads_share_a_budget_of_pixels_and_keep_no_picture(tmp_path, monkeypatch):
    Image.new("RGB", (10, 10)).save(tmp_path / "a.png")
    monkeypatch.setattr(decoding, "_PIXELS", Budget(250))
    pairs, seen = threading.Barrier(2, timeout=60), []

    def count_the_living(picture):
        seen.append(weakref.ref(picture))
        pairs.wait()
        living = sum(other() is not None for other in list(seen))
        pairs.wait()
        return living

    loads = read_ahead(lambda _: load_image(tmp_path / "a.png", count_the_living), range(8), 8, 8)
    assert [loading.result() for _, loading in loads] == [2] * 8


def test_running_out_of_memory_names_the_image(tmp_path):
    Image.new("RGB", (10, 10)).save(tmp_path / "a.png")
    with pytest.raises(OutOfMemoryError, match=r"out of memory; .*a\.png is too large"):
        load_image(tmp_path / "a.png", lambda _: bytearray(1 << 55))


def png_claiming(width, height):
    file = io.BytesIO()
    Image.new("L", (1, 1)).save(file, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file.getvalue()[24:29]
    return (
        file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
    )


def noisy_jpeg(**options):
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    Image.fromarray(noise).save(file, "JPEG", **options)
    return file.getvalue()


TRAILER = b"\0\0\1\n\16\0\0\0Image_UTC_Data1600000000000\xff\x11 and a video SEFT"


@pytest.mark.parametrize("options", [{}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("trailer", [b"", TRAILER])
def test_a_jpeg_without_its_end_marker_is_read_if_it_has_every_pixel(options, trailer):
    whole = noisy_jpeg(**options)
    assert distance(decode_image(whole[:-2] + trailer), decode_image(whole)) == 0
    for cut in (whole[:1000], whole[:2200], noisy_jpeg(progressive=True)[:2200]):
        with pytest.raises(ImageError, match="cannot be read"):
            decode_image(cut + trailer)


def test_a_png_with_megabytes_of_metadata():
    assert distance(decoded(Image.fromarray(PICTURE), icc_profile=bytes(3 << 20)), PICTURE) == 0


@pytest.mark.parametrize("pillows_limit", [1000, 10**6])
def test_a_huge_jpeg_is_decoded_at_an_eighth(pillows_limit, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 1000)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows_limit)
    large = Image.fromarray(PICTURE).resize((384, 256), Image.Resampling.NEAREST)
    assert distance(decoded(large, "JPEG"), PICTURE) < 5


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (noisy_jpeg()[:1000], "truncated"),
        (png_claiming(12000, 12000), "limit is 120,000,000 pixels"),
        (png_claiming(90000, 90000), "limit is 120,000,000 pixels"),
        (png_claiming(5100, 100), "limit is 50 to 1"),
    ],
    ids=range(7),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_unusable_files_name_their_cause(tmp_path, data, cause):
    (tmp_path / "bad.jpg").write_bytes(data)
    with pytest.raises(ImageError, match=f"bad.jpg: .*{cause}"):
        decode_image(tmp_path / "bad.jpg")


def test_a_pipe_is_refused_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    with pytest.raises(ImageError, match="not a regular file"):
        decode_image(tmp_path / "pipe.jpg")


def test_heic_without_the_extra_names_it(shared_data, monkeypatch):
    monkeypatch.setattr(decoding, "_readable_formats", lambda: ("JPEG",))
    with pytest.raises(ImageError, match="'heic' extra"):
        decode_image(shared_data / "images" / "hopper.heif")


def test_awkward_real_files(shared_data):
    found = find_images([shared_data / "images"])
    assert len(found) == len(list((shared_data / "images").iterdir()))
    images = {image.relative: decode_image(image.path) for image in found}
    assert {image.mode for image in images.values()} == {"RGB"}
    for name in ("Landscape_3.jpg", "Landscape_6.jpg"):
        assert distance(images[name], images["Landscape_1.jpg"]) < 5
    for name in ("hopper.avif", "hopper.heif", "hopper_orientation_6.webp"):
        assert distance(images[name], images["hopper.bmp"]) < 8
    assert distance(images["hopper_gray.jpg"].convert("L"), images["hopper.bmp"].convert("L")) < 5
    for name in ("pil123rgba.png", "pil123p.png", "transparent.webp"):
        assert images[name].getpixel((0, 0)) == (255, 255, 255)
    with Image.open(shared_data / "images" / "16bit.cropped.tif") as deep:
        assert distance(images["16bit.cropped.tif"].convert("L"), np.asarray(deep) // 4) == 0
    for name in ("tiff_16bit_RGB.tiff", "pil_sample_cmyk.jpg"):
        assert 5 < np.mean(images[name]) < 250, name


def test_walking(tmp_path):
    names = ["a.JPG", "b/a.JPG", "b/c/d.png", os.fsdecode(b"caf\xe9.jpg")]
    for name in [*names, "._a.JPG", ".thumbnails/x.jpg", "notes.txt"]:
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    (tmp_path / "alias").symlink_to(tmp_path / "b")
    (tmp_path / "self").symlink_to(tmp_path / "self")
    found = find_images([tmp_path, tmp_path / "a.JPG", tmp_path / "b"])
    assert sorted(image.relative for image in found) == sorted(names)


def test_what_looks_like_a_picture_and_is_left_out_is_counted(tmp_path, monkeypatch):
    causes = {
        "b.DNG": "RAW",
        "c/d.cr3": "RAW",
        "e.psd": "format",
        "a-masklabel.png": "mask",
        "c/@eaDir/": "thumbnails",
        "#recycle/": "deleted",
        "lost+found/": "cannot be read",
    }
    for name in ["a.jpg", "f.jpg?v=1", "g.jpg?v=1.5&w=2", "g.jpg?v=1.5&w=2.txt", *causes]:
        (file := tmp_path / (name + "x.jpg" * name.endswith("/"))).parent.mkdir(exist_ok=True)
        file.touch()
    listdir = os.listdir

    def guarded(folder):  # Permissions do not stop root, who runs CI.
        if folder.name == "lost+found":
            raise PermissionError
        return listdir(folder)

    monkeypatch.setattr(os, "listdir", guarded)
    found = find_images(tmp_path, left_out := {})
    assert [image.relative for image in found] == ["a.jpg", "f.jpg?v=1", "g.jpg?v=1.5&w=2"]
    assert len(left_out) == len(causes)
    assert all(cause in left_out[tmp_path / name] for name, cause in causes.items())
    assert [image.relative for image in find_images(tmp_path / "#recycle")] == ["x.jpg"]


def test_missing_and_empty_folders(tmp_path):
    with pytest.raises(ExtractError, match="nowhere: no such file or folder"):
        find_images([tmp_path / "nowhere"])
    with pytest.raises(ExtractError, match="no image files found"):
        find_images([tmp_path])
