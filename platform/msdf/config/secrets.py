"""Keeps the credentials of tracking and storage URIs out of everything that msdf writes."""

import json
import os
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote, unquote

from msdf.config.base import Settings
from msdf.config.schema import URI_KEYS, flatten, nest
from msdf.files import read_json, write_json, write_text

_URI_VARIABLES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "RAY_ADDRESS")
_SECRET_VARIABLES = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN")

_NAME = r"[\w-]*(?:pass|pwd|secret|token|key|sig|credential|auth)[\w-]*"
# Within other text, a URI ends at the next space.
_USER_IN_TEXT = re.compile(r"(?<=://)(?!/)\S*@")
_QUERY_IN_TEXT = re.compile(rf"(?i)([?&;]{_NAME}=)([^&;\s]*)")
# In a URI by itself, a secret runs on to the next parameter. An ODBC string is encoded inside one parameter.
_QUERY = re.compile(rf"(?is)((?:[?&;]|%3B){_NAME}(?:=|%3D))(.*?)(?=[&;][\w.-]+=|[&;]?\Z)")
_BEFORE_QUERY = re.compile(rf"(?is)(?:[^?]*@)?(?:[\w.-]+|\[[\w:]+\])(?::\d+)?(?:/[^?@]*)?(?=\?(?:[^@]*[&;])?{_NAME}=)")
_SCHEME = re.compile(r"[^:]*://|(?=[^/:]+:)(?!file:)")
_PATH_ONLY = re.compile(r"(?!https?:)[^:]*:///|(?:s3|gs|gcs)://[\w.-]+/[^@]*\s")


def _split(uri: str) -> tuple[str, str | None, str]:
    """The scheme, `user:password` and the rest. The password need not be percent-encoded."""
    if not (scheme := _SCHEME.match(uri)) or _PATH_ONLY.match(uri):
        return "", None, uri
    rest = uri[scheme.end() :]
    address = _BEFORE_QUERY.match(rest)  # so that an @ in the query is not taken for the password's end
    at = (address[0] if address else rest).rfind("@")
    return (scheme[0], rest[:at], rest[at:]) if at >= 0 else ("", None, uri)


def public_uri(uri: str) -> str:
    """A study's default folder is named by a digest of this, so its form must not change."""
    scheme, user, rest = _split(uri)
    return scheme + ("" if user is None else "***") + _QUERY.sub(r"\1***", rest)


def public(settings: Settings) -> Settings:
    return {key: public_uri(str(value)) if value and key in URI_KEYS else value for key, value in settings.items()}


def redact(text: str, *uris: str | None) -> str:
    """Hides credentials inside any URI, and those of `uris` and the environment wherever the text quotes them."""
    secrets = {os.environ.get(name, "") for name in _SECRET_VARIABLES}
    for uri in filter(None, (*uris, *map(os.environ.get, _URI_VARIABLES))):
        _, user, rest = _split(uri)
        secrets |= {(user or "").split(":", 1)[-1], *(value for _, value in _QUERY.findall(rest))}
    if secrets := {secret for secret in secrets if secret.strip()}:
        text = _quotations(frozenset(secrets)).sub("***", text)
    return _QUERY_IN_TEXT.sub(r"\1***", _USER_IN_TEXT.sub("***@", text))


@lru_cache(maxsize=8)
def _quotations(secrets: frozenset[str]) -> re.Pattern[str]:
    """Each secret, and each piece that a parser may cut from it and quote as a host, a port or a path."""
    wholes = {*secrets, *map(unquote, secrets), *(re.sub(r"[\t\r\n]", "", secret) for secret in secrets)}
    pieces = {piece for whole in wholes for piece in re.split(r"[\s@/#?:&;\\\[\]]", whole) if len(piece) > 2}
    return re.compile("|".join(map(_spellings, sorted(wholes | pieces, key=len, reverse=True))), re.IGNORECASE)


def _spellings(secret: str) -> str:
    """A pattern that matches the secret as it is, percent-encoded, or escaped by Python or JSON."""
    pattern = ""
    for letter in secret:
        forms = {letter, quote(letter, safe="", errors="replace"), repr(letter)[1:-1], json.dumps(letter)[1:-1]}
        forms |= {"'": {"\\'"}, " ": {"+"}}.get(letter, set())
        pattern += f"(?:{'|'.join(map(re.escape, sorted(forms, key=len, reverse=True)))})"
    return pattern


def remove_leaks(header: Path, summary: Path, log: Path, card: Path) -> None:
    """Removes a password that msdf 0.1.0 left in a study's log and model card. Other files are rewritten anyway."""
    if not header.exists():
        return
    job = flatten(read_json(header).get("job", {}))
    uris = [job.get(key) for key in URI_KEYS]
    with suppress(OSError, ValueError, LookupError):
        uris.append(read_json(summary)["mlflow"]["tracking_uri"])
    if log.exists() and (leaked := [uri for uri in uris if uri and public_uri(uri) != uri]):
        write_text(log, redact(log.read_text("utf-8", "replace"), *leaked))
    with suppress(OSError, ValueError, LookupError):
        stored = read_json(card)
        if public(settings := flatten(stored["job"])) != settings:
            write_json(card, stored | {"job": nest(public(settings))})
