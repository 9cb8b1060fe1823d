"""Captions where other programs read them: XMP sidecars, and the metadata of an `imagefolder`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from lxml import etree

from captioner import SettingsError, caption_images, read_captions
from tests.support.commands import error_of, run_command
from tests.support.jobs import paint_photos, use_guesser

OTHER = {"settings": {"opening": "see "}, "overwrite": True}
IPTC = "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/"
ALT = "XMP-iptcCore:AltTextAccessibility"
EDITED = """<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/" x:xmptk="An editor">
 <rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
  <!-- a remark -->
  <rdf:Description rdf:about="uuid:1" xmlns:xmp="http://ns.adobe.com/xap/1.0/"
    xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:own="http://example.com/own/"
    xmp:Rating="4" own:Notes="two&#xA;lines">
   <dc:subject><rdf:Bag><rdf:li>Zürich</rdf:li><rdf:li>R&amp;D</rdf:li></rdf:Bag></dc:subject>
  </rdf:Description>
 </rdf:RDF>
</x:xmpmeta>
<?xpacket end="w"?>
"""


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    use_guesser(tmp_path, monkeypatch)
    paint_photos(3)


def exiftool(*arguments):
    if not shutil.which("exiftool"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs exiftool on the PATH")
    return subprocess.run(["exiftool", *arguments], capture_output=True, check=True).stdout


def tags(path):
    return json.loads(exiftool("-json", "-G1", "-XMP:all", "-validate", "-warning", path))[0]


def alt_texts():
    found = (etree.parse(path) for path in sorted(Path("photos").glob("*.[xX][mM][pP]")))
    return [tree.findtext(f".//{{{IPTC}}}AltTextAccessibility/*/*") for tree in found]


def edit(path, old, new):
    text = Path(path).read_text("utf-8")
    assert old in text
    Path(path).write_text(text.replace(old, new), "utf-8")


def test_exiftool_reads_the_alt_text_and_no_picture_is_touched():
    before = {path: (path.read_bytes(), path.stat().st_ctime_ns) for path in Path().rglob("*.bmp")}
    caption_images("photos", xmp=True, settings={"opening": '<b> & "猫" ]]> '})
    found = tags("photos/01.xmp")
    assert (found[ALT], found["ExifTool:Validate"]) == ('<b> & "猫" ]]> a thing 1', "OK")
    assert before == {path: (path.read_bytes(), path.stat().st_ctime_ns) for path in before}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editors_sidecar_loses_nothing(encoding):
    (path := Path("photos/00.xmp")).write_text(EDITED, encoding, newline="\r\n")
    before = tags(path) | {"ExifTool:Validate": "OK"}
    before.pop("ExifTool:Warning", None)  # of the byte-order mark
    for options, text in (({}, "a thing 0"), (OTHER, "see a thing 0")):
        caption_images("photos", xmp=True, **options)
        assert tags(path) == before | {ALT: text}
    Path("photos/00.bmp").write_text("no picture")
    caption_images("photos", xmp=True, **OTHER)
    assert tags(path) == before
    for kept in ("<!-- a remark -->", '<?xpacket end="w"?>', 'own:Notes="two&#10;lines"'):
        assert kept in path.read_text("utf-8")


def test_a_persons_alt_text_stays_and_so_do_other_languages_and_later_work():
    exiftool(f"-{ALT}=Rex", f"-{ALT}-de=Hund", "photos/00.xmp")
    exiftool(f"-{ALT}-de=Katze", "photos/01.xmp")
    assert caption_images("photos", xmp=True).sidecars_kept == 2
    exiftool("-XMP:Rating=5", "-overwrite_original", "photos/02.xmp")
    caption_images("photos", xmp=True, **OTHER)
    assert alt_texts() == ["Rex", "Katze", "see a thing 2"]
    assert tags("photos/02.xmp")["XMP-xmp:Rating"] == 5
    caption_images("photos", xmp=True, discard="sidecars", **OTHER)
    found = tags("photos/00.xmp")
    assert (found[ALT], found[f"{ALT}-de"]) == ("see a thing 0", "Hund")


def test_each_picture_gets_the_sidecar_that_its_library_reads():
    Path("photos/00.bmp.xmp").write_text(EDITED, "utf-8")
    Path("photos/01.XMP").touch()
    shutil.copy("photos/00.bmp", "photos/02.png")
    for captioned in (4, 0):
        assert f"{captioned} captioned" in run_command("caption", "photos", "--xmp").stdout
    names = sorted(path.name for path in Path("photos").glob("*.[xX][mM][pP]"))
    assert names == ["00.bmp.xmp", "01.XMP", "02.bmp.xmp", "02.png.xmp"]
    assert alt_texts() == [f"a thing {n}" for n in (0, 1, 2, 0)]


@pytest.mark.parametrize("content", [EDITED[:300], "<html/>"])
def test_a_sidecar_that_is_not_xmp_stops_the_job_and_stays(content):
    Path("photos/01.xmp").write_text(content, "utf-8")
    assert "01.xmp: is not XMP" in error_of("caption", "photos", "--xmp", status=2)
    assert Path("photos/01.xmp").read_text("utf-8") == content


def test_both_kinds_are_written_though_a_person_has_one_of_them():
    Path("photos/00.txt").write_text("Rex")
    assert caption_images("photos", sidecar=True, xmp=True).sidecars_kept == 1
    assert alt_texts() == [f"a thing {n}" for n in range(3)]
    assert [Path(f"photos/0{n}.txt").read_text() for n in (0, 1)] == ["Rex", "a thing 1\n"]


def test_corrections_in_the_results_are_what_is_delivered():
    def job(out="out.csv", **options):
        caption_images("photos", out, xmp=True, sidecar=True, **options)
        texts = [Path(f"photos/0{n}.txt") for n in range(3)]
        assert [
            path.read_text().strip() if path.exists() else None for path in texts
        ] == alt_texts()
        return alt_texts()

    job()
    edit("out.csv", "a thing 0", "Rex")
    Path("out.csv").write_text("".join(Path("out.csv").read_text().splitlines(True)[:-1]))
    assert job() == ["Rex", "a thing 1", None]
    edit("out.csv", "Rex", "Rex, asleep")
    assert job(**OTHER) == ["Rex, asleep", "see a thing 1", None]
    assert job(None, overwrite=True)[:2] == ["Rex, asleep", "a thing 1"]
    assert job(discard="corrections", **OTHER) == [f"see a thing {n}" for n in range(3)]


@pytest.mark.parametrize("name", ["metadata.jsonl", "metadata.csv"])
def test_metadata_names_the_pictures_from_its_own_folder(name, monkeypatch):
    paint_photos(1, "photos/more")
    caption_images("photos", out := Path("photos", name).absolute())
    assert "file_name" in out.read_text() and "image" not in out.read_text()
    names = ["00.bmp", "01.bmp", "02.bmp", "more/00.bmp"]
    assert [image.name for image in read_captions("photos").images] == names
    before = out.read_text()
    monkeypatch.chdir("photos/more")
    assert caption_images("..", out).unchanged == 4 and out.read_text() == before
    with pytest.raises(SettingsError, match="within its own folder"):
        caption_images("..", name)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_metadata_with_an_image_column_is_respelt_and_keeps_its_corrections(suffix):
    caption_images("photos", f"photos/out.{suffix}")
    edit(f"photos/out.{suffix}", '"a thing 0"', '"Rex"')
    for path in Path("photos").glob("*out.*"):
        path.rename(path.with_name(path.name.replace("out", "metadata")))
    assert caption_images("photos", out := Path(f"photos/metadata.{suffix}")).unchanged == 3
    found = [(image.name, *image.captions) for image in read_captions("photos").images]
    assert found == [("00.bmp", "Rex"), ("01.bmp", "a thing 1"), ("02.bmp", "a thing 2")]
    assert "image" not in out.read_text()
