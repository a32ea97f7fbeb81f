import pytest


@pytest.fixture(scope="session")
def still_encoder(tmp_path_factory):
    """Without dropout."""
    from tests.support.encoders import save_encoder

    return save_encoder(tmp_path_factory.mktemp("still"), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
