"""A caption as IPTC's alt text, in an XMP sidecar that may hold other programs' work as well."""

from collections import Counter
from pathlib import Path
from typing import Any

from lxml import etree

from extract.base.files import atomic_write
from extract.base.outputs import OutputError
from extract.base.paths import is_image_name
from extract.base.safe_text import terminal_text
from pipelines.captioning.batch.items import stamp_if_any
from pipelines.captioning.batch.sidecars import Folder, Record

_RDF = "{http://www.w3.org/1999/02/22-rdf-syntax-ns#}"
_IPTC = "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/"
_FIELD = f"{{{_IPTC}}}AltTextAccessibility"
_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_BLANK = f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_RDF[1:-1]}"/></x:xmpmeta>'


class XmpFolder(Folder):
    journal_name, suffixes = ".xmp.journal", ("xmp",)

    def pair(self, names: list[str]) -> None:
        self._existing = {name[:-4]: name for name in names if name.lower().endswith(".xmp")}
        self._stems = Counter(Path(name).stem for name in names if is_image_name(name))

    def sidecar(self, image: str) -> Path:
        """Adobe's `a.xmp`, unless there is an `a.jpg.xmp` or another picture has that stem."""
        stem = Path(image).stem
        stem = image if image in self._existing or self._stems[stem] > 1 else stem
        return self.path / self._existing.get(stem, f"{stem}.xmp")

    def text(self, image: str, record: Record) -> str:
        if record.stamp and record.stamp == stamp_if_any(self.sidecar(image)):
            return record.captions[0]
        rdf = _read(self.sidecar(image))
        items = sorted(rdf.iterfind(f"*/{_FIELD}/*/*"), key=lambda item: not _is_default(item))
        plain = (node.get(_FIELD) or node.findtext(_FIELD) for node in rdf.iterfind("*"))
        texts = (text.strip() for text in (*(item.text for item in items), *plain) if text)
        return next(filter(None, texts), "")

    def put(self, image: str, caption: str) -> None:
        """Only the default language's text changes."""
        rdf = _read(path := self.sidecar(image))
        for node in rdf.findall(f"*[@{_FIELD}]"):
            del node.attrib[_FIELD]
        if (field := rdf.find(f"*/{_FIELD}")) is None:
            about = rdf.xpath("string(*/@*[local-name() = 'about'])")  # One packet has one subject.
            node = etree.SubElement(
                rdf, f"{_RDF}Description", {f"{_RDF}about": about}, {"Iptc4xmpCore": _IPTC}
            )
            field = etree.SubElement(node, _FIELD)
        if (languages := field.find("*")) is None:
            field.text, languages = None, etree.SubElement(field, f"{_RDF}Alt")
        for item in [*filter(_is_default, languages.iterfind("*"))]:
            languages.remove(item)
        if caption:
            languages.insert(0, item := etree.Element(f"{_RDF}li", {_LANGUAGE: "x-default"}))
            item.text = terminal_text(caption)  # XML cannot hold control characters.
        elif not len(languages):
            field.getparent().remove(field)
        with atomic_write(path) as file:
            file.write(etree.tostring(rdf.getroottree(), encoding="utf-8") + b"\n")


def _is_default(item: Any) -> bool:
    return item.get(_LANGUAGE, "x-default").lower() == "x-default"


def _read(path: Path) -> Any:
    """Its `rdf:RDF` element. A missing or empty file is a blank one."""
    content = path.read_bytes().lstrip() if path.exists() else b""
    try:
        parser = etree.XMLParser(resolve_entities=False, huge_tree=True)  # Masks can pass 10 MB.
        return next(etree.fromstring(content or _BLANK, parser).iter(f"{_RDF}RDF"))
    except (etree.XMLSyntaxError, StopIteration) as error:
        cause = getattr(error, "msg", "it has no rdf:RDF")
        raise OutputError(f"{path}: is not XMP ({cause}); mend it, or remove it") from error
