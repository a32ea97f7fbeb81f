"""Several texts of a row travel as one, so that splitting, repeats and windows of rows treat them as any other.

The marks between them are noncharacters, which Unicode keeps for a program's own use.
"""

PAIR_MARK, COLUMN_MARK = "\ufdd0", "\ufdd1"


def shown(text: str) -> str:
    return text.replace(PAIR_MARK, " | ").replace(COLUMN_MARK, " ")
