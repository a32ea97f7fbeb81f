"""The sizes beyond which data is refused."""

MAX_TEXT_CHARACTERS = 1_000_000
MAX_LINE_CHARACTERS = 10_000_000  # a line holds other columns too, and JSON escapes a character in up to twelve
MAX_CLASSES = 1_000
MAX_JSON_DEPTH = 200
MAX_SPARSE_CELLS = 25_000_000  # from A1 to the last filled row and column of a nearly empty sheet
