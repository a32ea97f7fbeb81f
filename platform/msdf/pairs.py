"""A pair of texts travels as one, so that splitting, repeats and windows of rows treat it as any other."""

PAIR_MARK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use
SHOWN_MARK = " | "
