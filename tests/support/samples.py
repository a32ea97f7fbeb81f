"""A generated data set that a random encoder learns in a few steps."""

import csv
import random

TOPICS = {
    "fruit": ["apple", "pear", "plum", "grape", "melon"],
    "tool": ["hammer", "saw", "drill", "wrench", "chisel"],
    "weather": ["rain", "snow", "wind", "fog", "frost"],
}
FILLER = ["the", "one", "some", "near", "under", "old", "new", "small", "big", "very", "and", "with"]
WORDS = [*FILLER, *(word for words in TOPICS.values() for word in words)]


def sample_rows(count=300, seed=0):
    """Distinct (text, label) rows. A tenth have a label drawn at random, so that no model is perfect."""
    draw, rows = random.Random(seed), {}
    while len(rows) < count:
        label = list(TOPICS)[len(rows) % len(TOPICS)]
        words = draw.choices(FILLER, k=draw.randint(1, 12)) + draw.choices(TOPICS[label], k=draw.randint(2, 4))
        draw.shuffle(words)
        rows.setdefault(" ".join(words), label if draw.random() > 0.1 else draw.choice(list(TOPICS)))
    return list(rows.items())


def write_rows(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return str(path)
