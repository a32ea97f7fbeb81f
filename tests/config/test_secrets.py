import pytest

from msdf.config.secrets import redact
from msdf.config.validation import make_job
from msdf.errors import UserError


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://ada:s3cr3t@db/mlflow", "postgresql://***@db/mlflow"),
        ("https://ada:s3@cr3t@host:5000", "https://***@host:5000"),
        ("s3://bucket/runs?region=x&secret_key=s3cr3t", "s3://bucket/runs?region=x&secret_key=***"),
        ("sqlite:////home/ada@work/mlflow.db", "sqlite:////home/ada@work/mlflow.db"),
    ],
)
def test_credentials_go_and_the_rest_stays(uri, shown):
    assert redact(uri) == shown


def test_a_password_is_hidden_where_a_library_quotes_it_decoded():
    assert redact("no access with s3/cr3t", "mysql://ada:s3%2Fcr3t@db") == "no access with ***"


def test_a_refused_uri_is_not_echoed_with_its_password():
    with pytest.raises(UserError, match="should be a URI") as raised:
        make_job({"tracking.uri": "ada:s3cr3t@db/mlflow"})
    assert "s3cr3t" not in str(raised.value)
