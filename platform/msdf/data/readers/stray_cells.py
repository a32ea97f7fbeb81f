"""A cell far from an xlsx table. Calamine would hold every empty cell up to it, and abort when memory ends."""

import re
import zipfile
from typing import IO
from xml.etree import ElementTree

from msdf.data.limits import MAX_SPARSE_CELLS
from msdf.errors import UserError

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c [^>]*?\br="([A-Z]+)([0-9]+)"[^>]*(?<!/)>(?!</)')


def refuse_stray_cells(stream: IO[bytes], name: str, sheet: str) -> None:
    cells, lowest, rightmost = 0, (0, b""), (0, b"", b"")
    for match in _FILLED_CELL.finditer(_sheet_xml(stream, sheet)):
        letters, row = match.groups()
        cells += 1
        lowest, rightmost = max(lowest, (int(row), letters)), max(rightmost, (len(letters), letters, row))
    width = sum((letter - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(rightmost[1])))
    if lowest[0] * width > max(MAX_SPARSE_CELLS, 20 * cells):
        corners = dict.fromkeys([(rightmost[1] + rightmost[2]).decode(), f"{lowest[1].decode()}{lowest[0]}"])
        raise UserError(
            f"Sheet '{sheet}' of {name} has only {cells:,} filled cells, and reaches as far as cell "
            f"{' and '.join(corners)}. Delete what lies outside the table, or save the table as CSV."
        )


def _sheet_xml(stream: IO[bytes], sheet: str) -> bytes:
    try:
        with zipfile.ZipFile(stream) as archive:
            book, links = (
                ElementTree.fromstring(archive.read(f"xl/{part}"))
                for part in ("workbook.xml", "_rels/workbook.xml.rels")
            )
            about = next(each.attrib for each in book.iterfind(".//{*}sheet") if each.get("name") == sheet)
            link = next(value for key, value in about.items() if key.endswith("}id"))
            target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
            return archive.read(target[1:] if target.startswith("/") else f"xl/{target}")
    except (zipfile.BadZipFile, ElementTree.ParseError, KeyError, StopIteration):
        return b""  # xls, ods or damage, which are Calamine's to judge
