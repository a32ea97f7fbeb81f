import json
import random
from urllib.parse import quote, quote_plus

import pytest
import requests

from msdf.config.schema import URI_KEYS, make_job
from msdf.config.secrets import public, redact
from msdf.errors import UserError


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("postgresql://ada:s3cr3t@db/mlflow", "postgresql://***@db/mlflow"),
        ("https://ada:s3@cr3t@host:5000", "https://***@host:5000"),
        ("s3://bucket/runs?region=x&secret_key=s3cr3t", "s3://bucket/runs?region=x&secret_key=***"),
        ("https://t0ken@host/mlflow", "https://***@host/mlflow"),
        ("https://host?token=s3cr3t&a=b;sig=x", "https://host?token=***&a=b;sig=***"),
        ("https://ada:x?key=y@host", "https://***@host"),
        ("mysql://ada:s3/cr3t@[::1]:3306/runs?ssl_key=k.pem", "mysql://***@[::1]:3306/runs?ssl_key=***"),
        ("s3://bucket/my runs/ada@work", "s3://bucket/my runs/ada@work"),
        ("databricks://profile:prefix", "databricks://profile:prefix"),
        ("/mnt/ada@work/10:30", "/mnt/ada@work/10:30"),
        ("10.0.0.1:6379", "10.0.0.1:6379"),
        ("sqlite:////home/ada@work/mlflow.db", "sqlite:////home/ada@work/mlflow.db"),
    ],
)
def test_credentials_go_and_the_rest_stays(uri, shown):
    """The forms are those of 0.1.0, which named default folders by them."""
    assert redact(uri) == public({"tracking.uri": uri})["tracking.uri"] == shown


def passwords(count):
    """Each with the words in it, between which stands any character, plain or percent-encoded."""
    draw, odd = random.Random(0), [*" \t\n\r@/#?:;&'\"\\%+[]{}*$雪é", "%20", "%40", "%2F", "://", "  "]
    for _ in range(count):
        words = ["".join(draw.choices("JQXZjqxz", k=5)) for _ in range(draw.randint(1, 4))]
        yield "".join(draw.choice(["", *odd]) + word for word in words) + draw.choice(["", *odd]), words


@pytest.mark.parametrize(
    "form",
    [
        "https://ada:{}@host:5000/mlflow",
        "https://{}@host",
        "s3://AKIA:{}@bucket/runs?region=x",
        "postgresql://ada@db/runs?password={}&sslmode=require",
        "https://host:5000?a=b&access_token={}",
        "mssql+pyodbc:///?odbc_connect=UID%3Dada%3BPWD%3D{}",
        "ray://ada:{}@head:10001",
    ],
)
def test_no_character_in_a_password_lets_part_of_it_out(form, monkeypatch):
    for password, words in passwords(150):
        if "//{}" in form and ":" in password:
            continue  # that is a user's name and a password
        uri = form.replace("{}", password)
        try:
            parsed = requests.Request("GET", uri).prepare().url
        except (requests.RequestException, ValueError) as error:
            parsed = str(error)
        quoted = [uri, repr(uri), json.dumps(uri), uri.splitlines()[0], quote(password), quote_plus(password), parsed]
        written = [*public(dict.fromkeys(URI_KEYS, uri)).values(), *(redact(f"no {text} here", uri) for text in quoted)]
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", uri)
        written.append(redact(f"cannot reach {uri}"))
        assert not [text for text in written for word in words if word.lower() in text.lower()], uri


def test_an_address_without_a_scheme_and_mlflows_token_are_hidden_too(monkeypatch):
    assert public({"resources.address": "ada:s3 cr3t@head:6379"}) == {"resources.address": "***@head:6379"}
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "t0ken\n")
    assert redact(r"Invalid header value 'Bearer t0ken\n'") == "Invalid header value 'Bearer ***'"


def test_a_password_is_hidden_where_a_library_quotes_it_decoded():
    assert redact("no access with s3/cr3t", "mysql://ada:s3%2Fcr3t@db") == "no access with ***"


def test_a_refused_uri_is_not_echoed_with_its_password():
    with pytest.raises(UserError, match="should be a URI") as raised:
        make_job({"tracking.uri": "ada:s3cr3t@db/mlflow"})
    assert "s3cr3t" not in str(raised.value)
