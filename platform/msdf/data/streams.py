"""Texts to predict, a chunk at a time."""

from collections.abc import Callable, Iterator, Sequence

from msdf.config.schema import DataConfig
from msdf.data.readers.habits import NO_HABITS, Habits
from msdf.data.rows import text_chunks
from msdf.data.selection import select_texts
from msdf.data.sources import find_source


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
    table = find_source(source or "-", config).open(config, trained_columns, habits)
    if not table.columns:
        return
    selection = select_texts(table, config, trained_columns)
    told = len(table.notes)
    for note in table.notes:
        on_note(note)
    for texts, _ in text_chunks(table, selection):
        yield texts.to_pylist()
    for note in table.notes[told:]:
        on_note(note)
