"""Texts to predict, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msdf.config.schema import DataConfig
from msdf.data.cells import clean_text
from msdf.data.folders import note_unread
from msdf.data.limits import MAX_TEXT_CHARACTERS
from msdf.data.readers.byte_sources import File
from msdf.data.readers.decoding import decode
from msdf.data.readers.habits import NO_HABITS, Habits
from msdf.data.rows import text_chunks
from msdf.data.selection import select_texts
from msdf.data.sources import find_source
from msdf.errors import UserError


def stream_texts(
    source: str | None,
    config: DataConfig,
    trained_columns: Sequence[str] = (),
    on_note: Callable[[str], object] = lambda note: None,
    habits: Habits = NO_HABITS,
) -> Iterator[list[str]]:
    """One text for each row of `source` (None or "-" for standard input), in order, empty ones too.

    `on_note` hears what was guessed or skipped, a sentence at a time.
    """
    unread: list[str] = []
    table = find_source(source or "-", config, unread).open(config, trained_columns, habits)
    if not table.columns:
        return
    selection = select_texts(table, config, trained_columns)
    told = len(table.notes)
    for note in (*unread, *table.notes):
        on_note(note)
    for texts, _ in text_chunks(table, selection):
        yield texts.to_pylist()
    for note in table.notes[told:]:
        on_note(note)


def stream_documents(
    folder: Path, files: Sequence[Path], config: DataConfig, on_note: Callable[[str], object], habits: Habits
) -> Iterator[str]:
    """One text for each of a folder's `files`."""
    on_note(f"Read each text file in {folder} as one text; name a file to predict its rows.")
    for note in note_unread(folder, files):
        on_note(note)
    for path in files:
        text = decode(File(path), config.encoding, habits.config.encoding)
        for note in text.notes:
            on_note(note)
        with text.open() as stream:
            content = stream.read(MAX_TEXT_CHARACTERS + 1)
        if len(content) > MAX_TEXT_CHARACTERS:
            raise UserError(f"{path} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters. Shorten it.")
        yield clean_text(content.removeprefix("\ufeff"))
