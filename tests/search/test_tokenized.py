import numpy as np
import pytest

from msdf.errors import UserError
from msdf.models.token_arrays import TokenArrays
from msdf.search.tokenized import check_tokenizer

UNKNOWN = 100


def tokens(unknown, known):
    ids = np.array([101, *[UNKNOWN] * unknown, *[7] * known, 102])
    return TokenArrays(ids, np.array([0, len(ids)]))


def test_a_few_unknowns_pass_and_more_are_noted():
    assert check_tokenizer(tokens(2, 98), UNKNOWN, "bert") == []
    assert check_tokenizer(tokens(0, 0), UNKNOWN, "bert") == []
    assert check_tokenizer(tokens(50, 0), None, "bytes") == []
    assert "bert turns 12%" in check_tokenizer(tokens(12, 88), UNKNOWN, "bert")[0]


def test_many_are_refused_even_in_short_texts():
    with pytest.raises(UserError, match=r"33%.*multilingual"):
        check_tokenizer(tokens(1, 2), UNKNOWN, "bert")
