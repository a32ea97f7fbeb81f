"""What a column's name and first cells say about it."""

import re
import unicodedata
from collections.abc import Collection, Sequence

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
_SPLIT_COLUMNS = frozenset({
    "split", "splits", "set", "subset", "partition", "fold", "dataset", "data_set", "data_split", "dataset_split",
    "data_type", "split_name", "set_type", "train_test", "train_test_split", "usage", "phase",
})
_BOOKKEEPING = frozenset({
    "id", "idx", "index", "uid", "uuid", "guid", "row", "row_id", "unnamed:_0", "split", "splits", "data_split",
    "fold", "kfold", "k_fold", "fold_id", "cv_fold", "partition", "is_train", "annotator", "annotator_id", "worker_id",
    "timestamp", "created_at", "updated_at",
})
# fmt: on
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "val", "dev", "eval"),
    "test": ("test", "testing"),
}
_ROLES = {name: role for role, names in SPLIT_NAMES.items() for name in names}
_ROLES |= {"development": "validation", "validate": "validation", "trial": "validation", "holdout": "test"}

_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")
_FRACTION = re.compile(r"[+-]?([0-9]*[.,][0-9]+([eE][+-]?[0-9]+)?|[0-9]+[eE]-[0-9]+) ?%?")
# A letter and a space, or a letter of the scripts from Thai to Chinese, most of which put no spaces between words.
_WORDS = re.compile(r"[^\W\d_][^\w\s]*\s|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")


def name_key(name: str) -> str:
    """The same for 'Review Text ' and 'review_text'."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def plain_word(cell: str) -> str:
    return unicodedata.normalize("NFKC", cell).strip().rstrip(".").casefold()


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


def are_scores(labels: Collection[str]) -> bool:
    """Whether distinct labels are numbers on a scale. Whole numbers are classes, and so are 0, 0.5 and 1."""
    fractions = [label for label in labels if _FRACTION.fullmatch(label)]
    numbers = {*fractions, *filter(is_number, labels)}
    return len(fractions) >= 2 and len(numbers) >= max(3, 0.75 * len(labels))


def split_role(cell: str) -> str | None:
    return _ROLES.get(plain_word(cell))


def holds_splits(name: str, cells: Sequence[str]) -> bool:
    """The less the name says, the more the cells must: 'train' and 'test' can be classes too."""
    key, roles = name_key(name), [split_role(cell) for cell in filled(cells)]
    nearly_all = roles.count(None) < len(roles) / 10
    if key in _SPLIT_COLUMNS:
        return any(roles) if "split" in key else nearly_all
    return nearly_all and "train" in roles and len(set(roles) - {None}) > 1


def is_bookkeeping(name: str, cells: Sequence[str]) -> bool:
    return name_key(name) in _BOOKKEEPING or holds_splits(name, cells)


def mean_length(cells: Sequence[str]) -> float:
    return sum(map(len, filled(cells))) / max(len(cells), 1)
