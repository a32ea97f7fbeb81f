"""Spreadsheets."""

from collections.abc import Callable, Collection

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from msdf.config.schema import DataConfig
from msdf.data.cells import cell_text
from msdf.data.readers.byte_sources import ByteSource
from msdf.data.readers.grids import Grid
from msdf.data.readers.habits import Habits
from msdf.data.readers.stray_cells import refuse_stray_cells
from msdf.data.table import SAMPLE_ROWS, Table
from msdf.data.wording import listing
from msdf.errors import UserError, first_line, nearest


def read_workbook(source: ByteSource, config: DataConfig, expected: Collection[str], habits: Habits) -> Table:
    def load(sheet: str) -> CalamineSheet:
        refuse_stray_cells(stream, source.name, sheet)
        return workbook.get_sheet_by_name(sheet, load_merged_cells=False)

    try:
        with source.open_seekable() as stream:
            workbook = CalamineWorkbook.from_filelike(stream)
            trained = habits.config.sheet if habits.config.sheet in workbook.sheet_names else None
            sheet, notes = _choose_sheet(workbook, load, source.name, config.sheet or trained)
            cells = sheet.to_python(skip_empty_area=False)
            rows = [[] if row.count("") == len(row) else list(map(cell_text, row)) for row in cells]
    except CalamineError as error:
        raise UserError(
            f"{source.name} is not a workbook that can be opened ({first_line(error)}). "
            "If it is an archive, unpack it; otherwise save it again as xlsx or CSV, without a password."
        ) from None
    first_rows = rows[:SAMPLE_ROWS]
    header = habits.header_index(first_rows, config.header, expected)
    return Grid(source.name, first_rows, header, None).table(rows, notes)


def _choose_sheet(
    workbook: CalamineWorkbook, load: Callable[[str], CalamineSheet], name: str, wanted: str | None
) -> tuple[CalamineSheet, list[str]]:
    if wanted is not None:
        if wanted not in workbook.sheet_names:
            raise UserError(
                f"data.sheet: {name} has no sheet '{wanted}', only {listing(workbook.sheet_names)}."
                + nearest(wanted, workbook.sheet_names)
            )
        return load(wanted), []
    sheets = [
        load(about.name)
        for about in workbook.sheets_metadata
        if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible
    ]
    sheets = [sheet for sheet in sheets if sheet.height]
    if not sheets:
        raise UserError(f"{name} has no visible sheet with rows in it.")
    longest = max(sheets, key=lambda sheet: sheet.height)
    others = listing(sheet.name for sheet in sheets if sheet is not longest)
    note = f"Read the longest sheet of {name}, '{longest.name}', and not {others}; set data.sheet for another."
    return longest, [note] if others else []
