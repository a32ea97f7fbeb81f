import random

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

from msdf.config.schema import ModelConfig
from msdf.marks import PAIR_MARK
from msdf.models.encoder import Encoder
from msdf.models.packing import Layout
from msdf.models.pretrained import EncoderSpec, load_weights, open_encoder
from msdf.models.token_arrays import has_segments, tokenize_pairs
from tests.support.samples import WORDS


def pairs(count, seed=0):
    draw = random.Random(seed)
    return [tuple(" ".join(draw.choices(WORDS, k=draw.randint(0, 14))) for _ in "ab") for _ in range(count)]


@pytest.mark.parametrize("template", [processors.BertProcessing, processors.RobertaProcessing])
def test_a_pair_has_the_tokenizers_own_ids_and_its_longer_text_is_cut_first(encoder, template):
    tokenizer, given = open_encoder(ModelConfig(encoder=encoder)).tokenizer, pairs(60)
    tokenizer.post_processor = template(("[SEP]", 2), ("[CLS]", 0))
    tokens = tokenize_pairs(tokenizer, [PAIR_MARK.join(pair) for pair in given], 100)
    for row, pair in enumerate(given):
        whole = tokens.take(np.array([row]), 100)[0].tolist()
        assert whole == tokenizer.encode(*pair).ids
        cut, middle = tokens.take(np.array([0, row]), 12)[0][-min(len(whole), 12) :].tolist(), whole.index(2)
        kept = cut.index(2)
        assert cut == [*whole[:kept], *whole[middle : middle + len(cut) - kept - 1], 2]
        assert min(middle, 5) <= kept and min(len(whole) - middle, 7) <= len(cut) - kept


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("family", ["bert", "distilbert", "mpnet", "electra", "deberta-v2"])
def test_a_pairs_vectors_are_the_plain_models(encoder_of, family, packed):
    choice = ModelConfig(encoder=encoder_of(family))
    opened, given = open_encoder(choice), pairs(5)
    config, tokenizer = opened.spec.config, opened.tokenizer
    segments = has_segments(tokenizer, config)
    assert segments == (family in ("bert", "electra"))
    ours = Encoder(
        EncoderSpec(config, tokenizer.get_vocab_size(), load_weights(opened)[0], segments=segments), choice, packed
    )
    ids, lengths = tokenize_pairs(tokenizer, [PAIR_MARK.join(pair) for pair in given], 100).take(np.arange(5), 100)
    plain, expected = transformers.AutoModel.from_pretrained(choice.encoder).eval(), []
    with torch.no_grad():
        for each in tokenizer.encode_batch(given):
            more = {"token_type_ids": torch.tensor([each.type_ids])} if segments else {}
            expected.append(plain(torch.tensor([each.ids]), **more)[0][0])
        found = ours.eval()(torch.from_numpy(ids), Layout(lengths, torch.device("cpu")), False).packed
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
