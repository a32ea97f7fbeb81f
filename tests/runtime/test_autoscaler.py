"""Ray's real autoscaler, starting nodes with pretend GPUs on this machine."""

import pytest
import yaml

from msdf.runtime.nodes import types_in
from tests.support.clusters import LocalCluster
from tests.support.faults import Faults
from tests.support.processes import free_port, until
from tests.support.whole import assert_whole

HEAD_ID, PORT = "f" * 51 + "00000", free_port()
STEPS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
CONFIG = {
    "cluster_name": "pretend",
    "max_workers": 3,
    "idle_timeout_minutes": 0.4,
    "upscaling_speed": 10,
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
        "headroom": {  # a worker type, whatever its name suggests
            "resources": {"CPU": 1, "GPU": 1, "object_store_memory": 100_000_000},
            "node_config": {},
            "min_workers": 0,
            "max_workers": 3,
        },
    },
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
        "head_node_id": HEAD_ID,
        "gcs_address": f"127.0.0.1:{PORT}",
    },
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    **{f"{step}_commands": [] for step in STEPS},
}


def test_worker_types_are_told_from_the_heads_by_role_and_capped_by_the_cluster():
    kinds = {"main": {"resources": {"CPU": 2}}, "head-like": {"resources": {"GPU": 1}}, "big": {"max_workers": 9}}
    config = {"head_node_type": "main", "max_workers": 4, "available_node_types": kinds}
    assert types_in(config) == [({"GPU": 1}, 4), ({}, 4)]


@pytest.mark.slow
def test_a_search_takes_the_cluster_from_no_gpu_to_three_and_back(quick, tmp_path):
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(CONFIG))
    faults = Faults(tmp_path)
    job = [*quick, *faults.search(*(f"wait-{n}" for n in range(5))), f"out={tmp_path}/out"]
    with LocalCluster(
        "--num-cpus=1",
        "--include-dashboard=false",
        f"--autoscaling-config={tmp_path}/cluster.yaml",
        port=PORT,
        env={"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"},
        head_env={"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID},
    ) as cluster:
        head = cluster.head.raylets()
        assert len(head) == 1
        with cluster.msdf("tune", *job) as driver:
            driver.until(lambda: len(faults.waiting()) == 3)
            assert len(set(faults.waiting().values()) - head) == 3
            faults.go()
            assert driver.wait() == 0
        assert_whole(tmp_path / "out", 5)
        assert "Adding 3 node(s)" in (cluster.home / "ray/session_latest/logs/monitor.log").read_text()
        until(lambda: cluster.head.raylets() == head, "the workers to be given back")
