import pytest
from jupyter_client.manager import run_kernel

from msdf.config.documents import SHIPPED


@pytest.mark.slow
def test_a_notebook_gets_plain_lines_and_one_display_that_is_updated(quick, tmp_path):
    messages = []
    with run_kernel(cwd=SHIPPED) as kernel:
        code = f"import msdf; msdf.tune(*{quick!r}, 'search.trials=3', out={str(tmp_path)!r});"
        assert kernel.execute_interactive(code, output_hook=messages.append, timeout=300)["content"]["status"] == "ok"
    kinds, contents = [each["msg_type"] for each in messages], [each["content"] for each in messages]
    printed = "".join(each.get("text", "") for each in contents)
    assert "\x1b" not in printed and all(f"trial {number} " in printed for number in range(3))
    assert kinds.count("display_data") == 1
    assert "3/3 done" in [each["data"] for each in contents if "transient" in each][-1]["text/html"]
