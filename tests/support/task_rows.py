"""Rows of each task that a random encoder learns in a few steps, with its settings, metric and least score."""

from tests.support.samples import FILLER, TOPICS

LEVELS = {"fruit": 1000, "tool": 2000, "weather": 3000}


def row_of(task, draw):
    def text(*topics):
        words = [*draw.choices(FILLER, k=3), *(word for topic in topics for word in draw.choices(TOPICS[topic], k=2))]
        return " ".join(draw.sample(words, len(words)))

    one, other = draw.choices(list(TOPICS), k=2)
    several = [topic for topic in TOPICS if draw.random() < 0.4]
    return {
        "regression": {"text": text(one), "label": LEVELS[one] + draw.uniform(-50, 50)},
        "multi_label": {"text": text(*several), "label": several},
        "positive": {"text": text(one), "label": one},
        "pair": {"text": text(one), "reply": text(other), "label": other},  # only the segments say which is which
    }[task]


SETTINGS = {
    "regression": ([], "spearman", 0.7),
    "multi_label": ([], "micro_f1", 0.85),
    "positive": (["data.positive=tool", "data.min_precision=0.9"], "recall_at_precision", 0.85),
    "pair": (["data.pair=reply"], "macro_f1", 0.85),
}
