import pytest

import msdf


def repeating(first, form):
    repeats = (f"a{n + 1}: &a{n + 1} " + form % ", ".join([f"*a{n}"] * 9) for n in range(9))
    return "\n".join([f"a0: &a0 {first}", *repeats])


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (repeating("[x]", "[%s]") + "\ndata.text: *a9", "with its anchors written out"),
        (repeating("{x: y}", "{<<: [%s]}"), "with its anchors written out"),
        ("data.text: &loop [*loop]", "an anchor holds itself"),
        ("data.text: " + "[" * 5000 + "]" * 5000, "nested more than 32 deep"),
        ("\n".join(["a0: &a0 x", *(f"a{n + 1}: &a{n + 1} [*a{n}]" for n in range(600))]), "nested more than 32 deep"),
        ("# notes\n" * 100_000, "over the limit"),
    ],
    ids=["lists", "merges", "loop", "deep", "deep by anchors", "long"],
)
def test_yaml_past_a_limit_is_refused_wherever_it_is_given(quick, tmp_path, document, said):
    (path := tmp_path / "file.yaml").write_text(document)
    for job in ([path, *quick], [*quick, f"search.space={path}"], [*quick, f"ablation.plan={path}"]):
        with pytest.raises(msdf.UserError, match=said):
            msdf.check(*job)


def test_ordinary_anchors_work(quick, tmp_path):
    (path := tmp_path / "plan.yaml").write_text("a: &a {train.lr: 1e-3}\nb: {<<: *a, model.afm: none}")
    assert msdf.check(*quick, f"ablation.plan={path}")["variants"][1]["changes"] == {
        "train.lr": 1e-3,
        "model.afm": "none",
    }
