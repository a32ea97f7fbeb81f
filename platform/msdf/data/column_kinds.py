"""What a column's name and first cells say about it."""

import re
from collections.abc import Sequence

# fmt: off
TEXT_NAMES = frozenset({
    "text", "texts", "sentence", "review", "content", "message", "body", "comment", "tweet", "document", "utterance",
    "query", "question", "description", "headline", "sms", "feedback", "input", "review_text", "comment_text",
    "文本", "内容", "评论", "正文", "句子",
})
LABEL_NAMES = frozenset({
    "label", "labels", "class", "category", "target", "sentiment", "intent", "topic", "tag", "y", "class_index",
    "标签", "类别", "分类",
})
# fmt: on

_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")
# A letter and a space, or a letter of the scripts from Thai to Chinese, most of which put no spaces between words.
_WORDS = re.compile(r"[^\W\d_][^\w\s]*\s|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")


def name_key(name: str) -> str:
    """The same for 'Review Text ' and 'review_text'."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def filled(cells: Sequence[str]) -> list[str]:
    return [stripped for cell in cells if (stripped := cell.strip())]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def holds_numbers(cells: Sequence[str]) -> bool:
    values = filled(cells)
    return bool(values) and sum(map(is_number, values)) >= 0.95 * len(values)


def holds_categories(cells: Sequence[str]) -> bool:
    values = filled(cells)
    return bool(values) and len(set(values)) <= len(values) / 2


def holds_prose(cells: Sequence[str]) -> bool:
    values = filled(cells)
    wordy = sum(_WORDS.search(value) is not None for value in values)
    return wordy > len(values) / 2 and mean_length(cells) >= 8 and not holds_categories(values)


def mean_length(cells: Sequence[str]) -> float:
    return sum(map(len, filled(cells))) / max(len(cells), 1)
