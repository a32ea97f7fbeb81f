import re

from msdf.config.documents import JOBS, PLANS, SHIPPED, SPACES, shipped_names
from msdf.config.schema import keys_for, make_job, typed_value
from msdf.models.heads.options import BUILT_IN

DOCS = SHIPPED / "docs"


def documented_defaults():
    rows = re.findall(r"^\| `([\w.]+)` \| (.*?) \|", (DOCS / "configuration.md").read_text(encoding="utf-8"), re.M)
    return {key: default for key, default in rows if "." in key or key in ("out", "seed")}


def test_every_key_is_documented_and_no_other():
    assert set(documented_defaults()) == set().union(*map(keys_for, BUILT_IN))


def test_documented_defaults_are_the_schema_s():
    for key, written in documented_defaults().items():
        arch = next(arch for arch in BUILT_IN if key in keys_for(arch))
        default = make_job({"model.arch": arch}).settings()[key]
        literal = re.fullmatch("`([^`]+)`", written)
        assert (literal and typed_value(key, literal[1], arch)) == default, key


def test_every_shipped_document_is_documented():
    text = "".join((DOCS / f"{page}.md").read_text(encoding="utf-8") for page in ("search", "ablation"))
    names = [name for shipped in (JOBS, PLANS, SPACES) for name in shipped_names(shipped)]
    assert [name for name in names if f"`{name}`" not in text] == []
