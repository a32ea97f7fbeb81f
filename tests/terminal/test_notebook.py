import pytest
from jupyter_client.manager import run_kernel

from msdf.config.documents import SHIPPED


@pytest.mark.slow
def test_a_notebook_gets_plain_lines_and_one_display_that_is_updated(quick, tmp_path):
    messages = []
    with run_kernel(cwd=SHIPPED) as kernel:
        code = f"import msdf; msdf.tune(*{quick!r}, 'search.trials=3', out={str(tmp_path)!r});"
        assert kernel.execute_interactive(code, output_hook=messages.append, timeout=300)["content"]["status"] == "ok"
    printed = "".join(each["content"].get("text", "") for each in messages)
    assert "\x1b" not in printed and all(f"trial {number} " in printed for number in range(3))
    displays = (each["content"] for each in messages if each["msg_type"].endswith("display_data"))
    last = {each["transient"]["display_id"]: each["data"].get("text/html") for each in displays}
    [shown] = filter(None, last.values())  # Ray Tune adds one, which stays empty
    assert "3/3 done" in shown
