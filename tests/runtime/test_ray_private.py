"""Fails when Ray changes a private name that msdf relies on, or when another file comes to rely on one."""

import ast
import inspect
import math
import re
from pathlib import Path

from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.tune import schedulers

import msdf
from msdf.environment import variables
from msdf.runtime import ray_private


def test_a_forgotten_token_gives_way_to_the_next():
    from ray._raylet import AuthenticationTokenLoader

    for token in ("first", "second"):
        with variables({"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}):
            ray_private.forget_token()
            assert AuthenticationTokenLoader.instance().get_raw_token(ignore_auth_mode=True) == token
    ray_private.forget_token()


def test_train_still_makes_the_helpers_that_are_left_out():
    source = inspect.getsource(DataParallelTrainer._create_default_callbacks)
    assert all(f"{name}(" in source for name in ray_private.WithoutIdleHelpers.IDLE)


def test_the_limit_of_each_scheduler_is_read():
    assert ray_private.most_iterations(schedulers.ASHAScheduler(max_t=7)) == 7
    assert ray_private.most_iterations(schedulers.HyperBandScheduler(max_t=9)) == 9
    assert ray_private.most_iterations(schedulers.ASHAScheduler(max_t=7, stop_last_trials=False)) == math.inf
    assert ray_private.most_iterations(schedulers.ASHAScheduler("time_total_s", max_t=7)) == math.inf
    assert ray_private.trials_ahead(schedulers.HyperBandScheduler(max_t=27, reduction_factor=3)) == 4


def test_kuberays_autoscaler_still_reads_its_cluster_this_way():
    from ray.autoscaler._private.kuberay import autoscaling_config

    source = inspect.getsource(autoscaling_config.AutoscalingConfigProducer)
    assert "self.kubernetes_api_client.get(self._ray_cr_path)" in source
    assert "_derive_autoscaling_config_from_ray_cr(ray_cr)" in source


def test_no_other_file_imports_a_private_name_of_ray_and_none_replaces_an_attribute():
    for path in Path(msdf.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and re.search(r" ray\b", text := ast.unparse(node)):
                assert "_internal" not in text
                assert path.name == "ray_private.py" or not re.search(r"[. ]_", text), path
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                assert not re.match(r"(ray|tune|schedulers)\.", ast.unparse(node)), path
