"""Keeps the credentials of tracking and storage URIs out of everything that msdf writes."""

import re
from urllib.parse import unquote

from msdf.config.base import Settings

URI_KEYS = ("tracking.uri", "recovery.storage", "resources.address")
_USER = re.compile(r"(?<=://)(\S*)@")
_QUERY = re.compile(r"(?i)([?&;][\w-]*(?:pass|pwd|secret|token|key|sig|credential|auth)[\w-]*=)([^&;\s]*)")


def redact(text: str, *uris: str | None) -> str:
    """The text without credentials inside URIs, and without those of `uris` wherever a library has quoted them."""
    for uri in filter(None, uris):
        passwords = [user.split(":", 1)[-1] for user in _USER.findall(uri)] + [
            value for _, value in _QUERY.findall(uri)
        ]
        for secret in filter(None, {form for password in passwords for form in (password, unquote(password))}):
            text = text.replace(secret, "***")
    return _QUERY.sub(r"\1***", _USER.sub(lambda found: found[0] if found[1].startswith("/") else "***@", text))


def public(settings: Settings) -> Settings:
    return {key: redact(str(value)) if value and key in URI_KEYS else value for key, value in settings.items()}
