"""Removes a password that msdf 0.1.0 left in a study's folder. The header and the summary are written anew anyway."""

from contextlib import suppress

from msdf.config.schema import flatten, nest
from msdf.config.secrets import URI_KEYS, public, public_uri, redact
from msdf.files import read_json, write_json, write_text
from msdf.search.folder import StudyFolder
from msdf.serving.saved import CARD


def remove_leaks(folder: StudyFolder) -> None:
    if not folder.header_path.exists():
        return
    job = flatten(folder.header().get("job", {}))
    uris = [job.get(key) for key in URI_KEYS]
    with suppress(OSError, ValueError, LookupError):
        uris.append(read_json(folder.summary)["mlflow"]["tracking_uri"])
    if folder.log.exists() and (leaked := [uri for uri in uris if uri and public_uri(uri) != uri]):
        write_text(folder.log, redact(folder.log.read_text("utf-8", "replace"), *leaked))
    with suppress(OSError, ValueError, LookupError):
        card = read_json(folder.model / CARD)
        if public(settings := flatten(card["job"])) != settings:
            write_json(folder.model / CARD, card | {"job": nest(public(settings))})
