import json
import random
import re
import shlex
import socket
from pathlib import Path

import pytest
import yaml

from msdf.environment import NO_TELEMETRY
from msdf.errors import UserError
from msdf.runtime.cluster_check import check_cluster

TOP = Path(__file__).parents[2]
AWS, KUBERAY = "cluster.yaml", "kuberay.yaml"
GONE = object()

HEAD_NODE, GPU_NODE = "available_node_types head", "available_node_types gpu"
CLUSTER = "spec rayClusterSpec"
HEAD_GROUP, GPU_GROUP = f"{CLUSTER} headGroupSpec", f"{CLUSTER} workerGroupSpecs 0"
HEAD_POD, GPU_POD = f"{HEAD_GROUP} template spec containers 0", f"{GPU_GROUP} template spec containers 0"


def shipped(name):
    return json.loads(json.dumps(yaml.safe_load((TOP / name).read_text())))


def changed(document, changes):
    """A change's place is its keys, with spaces between."""
    for place, value in changes.items():
        *parents, last = (int(key) if key.isdigit() else key for key in place.split())
        part = document
        for key in parents:
            part = part[key]
        if value is GONE:
            del part[last]
        else:
            part[last] = value
    return document


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    calls = []

    def refuse(*arguments, **_):
        calls.append(arguments)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.chdir(TOP)
    yield
    assert not calls


@pytest.fixture
def check(tmp_path):
    def run(name, changes=None, *arguments):
        (tmp_path / name).write_text(json.dumps(changed(shipped(name), changes or {})))
        return dict(check_cluster(str(tmp_path / name), list(arguments)))

    return run


@pytest.mark.parametrize(
    ("name", "cpus", "blanks"),
    [
        (AWS, 4, "FILL_IN_AMI_ID and FILL_IN_SECURITY_GROUP_ID"),
        (KUBERAY, 3, "FILL_IN_IMAGE and FILL_IN_VOLUME_CLAIM"),
    ],
)
def test_shipped_files_pass_and_name_what_to_fill_in(name, cpus, blanks, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = dict(check_cluster(str(TOP / name), []))
    assert rows["trials"] == f"up to 8 at once, each on 1 worker with {cpus} CPUs and 1 GPU"
    assert rows["workers"] == f"gpu: 0 to 8 nodes ({cpus} CPU, 1 GPU), removed after 10 idle minutes"
    assert f"not ready: replace {blanks}" in rows["verdict"]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", [AWS, KUBERAY])
def test_a_filled_in_file_is_ready(name, tmp_path):
    (tmp_path / name).write_text(re.sub(r"FILL_IN_\w+", "mine", (TOP / name).read_text()))
    assert dict(check_cluster(str(tmp_path / name), []))["verdict"] == "no fault found (checked offline)"


def open_port(**source):
    return {"provider security_group": {"IpPermissions": [{"FromPort": 8265, "ToPort": 8265, **source}]}}


AWS_FAULTS = [
    ({"idle_timeout_minute": 5}, "unknown key 'idle_timeout_minute'. Did you mean 'idle_timeout_minutes'"),
    ({"max_workers": "many"}, "max_workers: 'many' is not of type 'integer'"),
    ({"head_node_type": "boss"}, "`head_node_type` must be one of"),
    ({"provider type": "awz"}, "Unsupported node provider: awz"),
    ({"max_workers": 2, f"{GPU_NODE} min_workers": 3}, "smaller than the sum of `min_workers`"),
    ({f"{GPU_NODE} min_workers": 3, f"{GPU_NODE} max_workers": 2}, "minimum of 3 workers, above its maximum of 2"),
    ({f"{GPU_NODE} min_workers": -1}, "negative number of workers"),
    ({f"{GPU_NODE} resources": {"CPU": 4, "gpu": 1}}, "resource 'gpu', which no trial asks for. Write 'GPU'"),
    ({f"{GPU_NODE} resources": {"CPUs": 4, "GPU": 1}}, "Write 'CPU'"),
    ({"idle_timeout_minutes": 0.5}, "idle timeout of 30 seconds"),
    ({f"{GPU_NODE} idle_timeout_s": 10}, "idle timeout of 10 seconds"),
    ({"provider region": GONE}, "provider.region is missing"),
    ({"provider region": "us-west-2a"}, "not a region"),
    ({"provider availability_zone": "us-west-2a, us-east-1b"}, "'us-east-1b', which is not in us-west-2"),
    (open_port(IpRanges=[{"CidrIp": "0.0.0.0/0"}]), "opens port 8265 to the world"),
    (open_port(Ipv6Ranges=[{"CidrIpv6": "::/0"}]), "opens port 8265 to the world"),
    ({f"{GPU_NODE} node_config SecurityGroupIds": GONE}, "opens SSH to the world"),
    ({f"{GPU_NODE} node_config ImageId": GONE}, "has no ImageId"),
    ({f"{GPU_NODE} node_config InstanceType": GONE}, "has no InstanceType"),
    ({f"{GPU_NODE} node_config InstanceType": "m5.xlarge"}, "claims a GPU, and m5.xlarge has none"),
    ({f"{HEAD_NODE} node_config InstanceMarketOptions": {"MarketType": "spot"}}, "the head and a spot instance"),
    ({"auth_mode": "disabled"}, "Token authentication is off"),
    ({"worker_start_ray_commands 0": "export RAY_AUTH_MODE=disabled"}, "Token authentication is off"),
    ({"head_start_ray_commands": GONE}, "every interface, with `--dashboard-host=0.0.0.0`"),
    ({"head_start_ray_commands 0": "mlflow server --host ::"}, "every interface, with `--host ::`"),
    ({"head_start_ray_commands": ["ray start --head"]}, "no worker would ever start"),
    ({"setup_commands": GONE}, "nightly Ray"),
    ({"file_mounts": {"~/x": "absent.txt"}}, "'absent.txt', which does not exist"),
]
KUBERAY_FAULTS = [
    ({"apiVersion": "ray.io/v1alpha1"}, "'ray.io/v1' was expected"),
    ({"spec entrypoint": GONE}, "'entrypoint' is a required property"),
    (
        {"spec entrypoint": "python -m msdf tune"},
        "deleted with the head's pod. Give the entrypoint an `out` under /msdf",
    ),
    ({"spec entrypoint": "msdf tune out=/msdf/../tmp"}, "deleted with the head's pod"),
    ({"spec entrypoint": "msdf tune out=/msdf/a search.trails=3"}, "Did you mean 'search.trials'"),
    ({"spec entrypoint": "msdf tune out=/msdf/a resources.cpus_per_worker=4"}, "do not hold that"),
    ({f"{HEAD_GROUP} template spec volumes": [{"name": "studies", "emptyDir": {}}]}, "on a persistent volume"),
    ({"spec runtimeEnvYAML": "env_vars: {WAIT: 60}"}, "runtimeEnvYAML is not a runtime environment"),
    ({f"{CLUSTER} rayVersion": "2.9.0"}, "rayVersion is 2.9.0"),
    ({f"{CLUSTER} authOptions": GONE}, "Token authentication is not set up"),
    ({f"{CLUSTER} authOptions mode": "disabled"}, "Token authentication is not set up"),
    ({f"{CLUSTER} autoscalerOptions": GONE}, "idle timeout of 60 seconds"),
    ({f"{HEAD_GROUP} serviceType": "LoadBalancer"}, "service is a LoadBalancer"),
    ({f"{HEAD_GROUP} headService": {"spec": {"type": "NodePort"}}}, "service is a NodePort"),
    ({f"{HEAD_GROUP} enableIngress": True}, "enableIngress opens the dashboard"),
    ({f"{HEAD_GROUP} rayStartParams": {"num-cpus": 0}}, "num-cpus: 0 is not of type 'string'"),
    ({f"{HEAD_POD} resources": GONE}, "failed to detect `CPU` resources"),
    ({f"{GPU_GROUP} minReplicas": 9}, "minimum of 9 workers, above its maximum of 8"),
    ({f"{GPU_GROUP} maxReplicas": GONE}, "'maxReplicas' is a required property"),
    ({f"{GPU_GROUP} resources": {"gpu": "1"}}, "Write 'GPU'"),
    ({f"{GPU_POD} resources": {"limits": {"cpu": 3, "gpu": 1}}}, "Write nvidia.com/gpu"),
    ({f"{GPU_POD} resources limits nvidia.com/gpu": GONE}, "must have nvidia.com/gpu in its limits"),
    ({f"{CLUSTER} enableInTreeAutoscaling": GONE, "spec entrypoint": "msdf tune out=/msdf/a"}, "starts empty"),
    ({f"{CLUSTER} workerGroupSpecs": 2 * shipped(KUBERAY)["spec"]["rayClusterSpec"]["workerGroupSpecs"]}, "2 worker"),
]


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [(AWS, *fault) for fault in AWS_FAULTS] + [(KUBERAY, *fault) for fault in KUBERAY_FAULTS],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named_and_no_other(check, name, changes, message):
    with pytest.raises(UserError, match="has 1 fault:") as caught:
        check(name, changes)
    assert message in str(caught.value)


def test_all_faults_are_listed_at_once(check):
    changes = {"colour": "red", "provider region": GONE, f"{GPU_NODE} resources": {"CPU": 4, "gpu": 1}}
    with pytest.raises(UserError, match=r"(?s)has 4 faults.*'colour'.*region.*'gpu'.*'train.epochs'"):
        check(AWS, changes, "train.epoch=2")


def test_a_message_quotes_no_section(check):
    with pytest.raises(UserError, match="provider: it is not of type 'object'") as caught:
        check(AWS, {"provider": [{"aws_secret_access_key": "hunter2"}]})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (AWS, open_port(IpRanges=[{"CidrIp": "203.0.113.0/24"}])),
        (AWS, {"head_start_ray_commands 0": "mlflow server --host ::1"}),
        (AWS, {f"{GPU_NODE} node_config": {"LaunchTemplate": {"LaunchTemplateName": "gpu"}}}),
        (AWS, {"idle_timeout_minutes": 0, f"{GPU_NODE} min_workers": 8}),
        (KUBERAY, {"spec entrypoint": "cd /app && msdf tune recovery.storage=s3://bucket/study > log"}),
        (KUBERAY, {f"{CLUSTER} authOptions": GONE, f"{HEAD_POD} env": [{"name": "RAY_AUTH_TOKEN", "valueFrom": {}}]}),
        (KUBERAY, {f"{CLUSTER} enableInTreeAutoscaling": False, f"{GPU_GROUP} replicas": 8}),
    ],
)
def test_sound_variations_pass(check, name, changes):
    assert check(name, changes)["trials"].startswith("up to 8 at once")


FOUR_GPUS = changed(
    shipped(AWS)["available_node_types"]["gpu"],
    {"max_workers": 2, "resources": {"CPU": 48, "GPU": 4}, "node_config InstanceType": "g5.12xlarge"},
)


@pytest.mark.parametrize(
    ("changes", "settings", "trials"),
    [
        ({}, "gpus_per_worker=0.25", "up to 32 at once, each on 1 worker with 1 CPU and 0.25 GPU"),
        ({}, "workers_per_trial=3", "up to 2 at once, each on 3 workers with 4 CPUs and 1 GPU"),
        ({}, "concurrent_trials=3", "up to 3 at once"),
        ({}, "concurrent_trials=20", "up to 8 at once, each on 1 worker with 4 CPUs and 1 GPU; resources.concurrent"),
        ({}, "gpus_per_worker=0 cpus_per_worker=2", "up to 16 at once"),  # none on the head
        ({}, "gpus_per_worker=0", "up to 32 at once, each on 1 worker with 1 CPU; a study that runs fewer"),
        ({"max_workers": 3}, "", "up to 3 at once"),
        ({"max_workers": 0}, "cpus_per_worker=4", "up to 2 at once"),  # the head alone
        ({"available_node_types big": FOUR_GPUS}, "", "up to 14 at once"),  # 2 x 4 + 6 x 1, of 8 nodes
        ({f"{GPU_NODE} resources": {}}, "", "not known offline: give node type 'gpu'"),
        ({f"{GPU_NODE} resources": {"CPU": 4}}, "", "not known offline"),
        ({f"{HEAD_NODE} resources": {}}, "", "up to 8 at once"),
    ],
)
def test_trials_at_once(check, changes, settings, trials):
    assert check(AWS, changes, *(f"resources.{each}" for each in settings.split()))["trials"].startswith(trials)


@pytest.mark.parametrize(
    ("changes", "setting", "message"),
    [
        ({}, "workers_per_trial=9", "A trial needs 9 workers"),
        ({}, "cpus_per_worker=8", "A trial needs 1 worker with 8 CPUs"),
        ({"max_workers": 0}, "gpus_per_worker=1", "do not hold that"),
        ({"max_workers": 2, "available_node_types big": FOUR_GPUS}, "workers_per_trial=9", "allows too few nodes"),
    ],
)
def test_a_trial_that_cannot_fit_is_a_fault(check, changes, setting, message):
    with pytest.raises(UserError, match=message):
        check(AWS, changes, f"resources.{setting}")


@pytest.mark.parametrize("name", [AWS, KUBERAY])
def test_a_job_is_sized_without_its_data(check, name, tmp_path):
    job = tmp_path / "job.yaml"
    job.write_text("data: {folder: /on/the/head, train: absent.csv}\nresources: {workers_per_trial: 2}")
    assert check(name, {}, str(job))["trials"].startswith("up to 4 at once")


def test_every_shipped_job_fits_the_shipped_cluster(check):
    jobs = [path for path in (TOP / "jobs").glob("*.yaml") if path.stem != "runtime_env"]
    assert {check(AWS, {}, str(job))["trials"].startswith("up to") for job in jobs} == {True}


def test_settings_are_added_to_a_rayjobs_own(check):
    own = {"spec entrypoint": "python -m msdf ablate in-the-image.yaml resources.workers_per_trial=4"}
    rows = check(KUBERAY, own, "resources.cpus_per_worker=2")
    assert rows["trials"] == "up to 2 at once, each on 4 workers with 2 CPUs and 1 GPU"
    assert "in-the-image.yaml, is not on this machine" in rows["note"]


def test_a_rayjob_is_found_among_other_objects(tmp_path):
    (tmp_path / "all.yaml").write_text(f"kind: PersistentVolumeClaim\n---\n{(TOP / KUBERAY).read_text()}\n---\n")
    assert dict(check_cluster(str(tmp_path / "all.yaml"), []))["cluster"] == "RayJob 'msdf'"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Cannot read the cluster file"),
        (b"", "must be a file for `ray up`"),
        (b"data: {train: a.csv}", "must be a file for `ray up`"),
        (b"kind: RayCluster", "or hold one KubeRay RayJob"),
        (b"a: 1\nb: [", "line 2 is not valid YAML"),
        (b"\xff\x00\xfe", "not valid YAML"),
        (b"provider: &loop [*loop]", "not valid YAML"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file.yaml").write_bytes(content)
    with pytest.raises(UserError, match=message):
        check_cluster(str(tmp_path / "file.yaml"), [])


def places(part, prefix=""):
    for key, inner in part.items() if isinstance(part, dict) else enumerate(part) if isinstance(part, list) else ():
        yield f"{prefix}{key}"
        yield from places(inner, f"{prefix}{key} ")


@pytest.mark.parametrize("name", [AWS, KUBERAY])
def test_any_damage_gives_a_verdict_or_a_user_error(check, name):
    chance, outcomes = random.Random(0), set()
    for place in places(shipped(name)):
        try:
            outcomes.add("verdict" in check(name, {place: chance.choice([GONE, None, 0, -1, "x", [], ["x"], {}])}))
        except UserError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from Ray Serve, which Ray's command line imports
def test_the_start_commands_use_options_that_ray_has():
    from ray.scripts.scripts import start

    config = shipped(AWS)
    commands = config["head_start_ray_commands"] + config["worker_start_ray_commands"]
    options = [shlex.split(each.partition("ray start")[2]) for each in commands if "ray start" in each]
    head, worker = (start.make_context("start", each).params for each in options)
    assert (head["head"], head["dashboard_host"], head["disable_usage_stats"]) == (True, "127.0.0.1", True)
    assert worker["address"] == f"$RAY_HEAD_IP:{head['port']}"


def test_a_submitted_job_gets_the_package_and_no_clutter(tmp_path):
    from zipfile import ZipFile

    from ray._private.runtime_env.packaging import create_package
    from ray.runtime_env import RuntimeEnv

    environment = RuntimeEnv(**shipped("jobs/runtime_env.yaml"))
    assert NO_TELEMETRY.items() <= environment["env_vars"].items()
    sent = [f"{environment['env_vars']['PYTHONPATH']}/msdf/cli.py", "jobs/data/a.csv", "data/runs/a.csv"]
    assert (TOP / sent[0]).is_file()
    for name in [
        *sent,
        ".venv/bin/python",
        "runs/a/model.safetensors",
        ".git/HEAD",
        ".mypy_cache/a",
        ".env",
        "key.pem",
    ]:
        (tmp_path / "top" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "top" / name).write_text("x")
    create_package(
        str(tmp_path / "top"), tmp_path / "job.zip", include_gitignore=True, excludes=environment["excludes"]
    )
    assert sorted(name for name in ZipFile(tmp_path / "job.zip").namelist() if not name.endswith("/")) == sorted(sent)
