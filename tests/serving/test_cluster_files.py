"""The files under cluster/ have never been deployed, so they are held to every schema that we have."""

import re
import tomllib

import pytest
import ray
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from deployments.app import build
from deployments.config import parse_settings
from deployments.planning.machine import Node
from deployments.planning.plan import plan
from tests.support.server import ROOT

CLUSTER = ROOT / "cluster"
DOCUMENTS = {path.name: list(yaml.safe_load_all(path.read_text())) for path in sorted(CLUSTER.glob("*.yaml"))}
CLAIM, SERVICE = DOCUMENTS["rayservice.yaml"]
KUBERAY = SERVICE["spec"]["rayClusterConfig"]
[LAUNCHER] = DOCUMENTS["launcher.yaml"]
SERVE_CONFIGS = {
    name: yaml.safe_load(document["spec"]["serveConfigV2"]) if document.get("kind") == "RayService" else document
    for name, documents in DOCUMENTS.items()
    for document in documents
    if "applications" in document or document.get("kind") == "RayService"
}


def args_of(name):
    [application] = SERVE_CONFIGS[name]["applications"]
    assert application["import_path"] == "deployments.app:build"
    return application["args"]


def test_no_file_goes_unchecked():
    assert {*SERVE_CONFIGS, "launcher.yaml"} == set(DOCUMENTS)


@pytest.mark.parametrize("name", SERVE_CONFIGS)
def test_a_serve_config_passes_serves_schema_and_ours(name, monkeypatch):
    monkeypatch.setattr("deployments.app.log_through_serve", lambda: None)
    ServeDeploySchema.model_validate(SERVE_CONFIGS[name])
    assert set(SERVE_CONFIGS[name]) <= set(ServeDeploySchema.model_fields)  # Serve ignores what it does not know
    assert parse_settings(args_of(name)).device == "cuda"
    assert isinstance(build(args_of(name)), ray.serve.Application)


def launcher_nodes():
    for kind in LAUNCHER["available_node_types"].values():
        resources = kind["resources"]
        card = next((name.split(":")[1] for name in resources if name.startswith("accelerator_type:")), None)
        yield from [Node(resources["CPU"], resources.get("GPU", 0), card)] * kind.get("max_workers", 1)


def kuberay_nodes():
    for group in KUBERAY["workerGroupSpecs"]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        yield from [Node(int(limits["cpu"]), int(limits.get("nvidia.com/gpu", 0)))] * group["maxReplicas"]


@pytest.mark.parametrize(("name", "nodes"), [("gpu.yaml", launcher_nodes), ("rayservice.yaml", kuberay_nodes)])
def test_the_largest_cluster_has_room_for_the_most_replicas(name, nodes):
    nodes = list(nodes())
    planned = plan(parse_settings(args_of(name)), nodes)
    assert planned.warnings == ()
    assert sum(model.gpus * model.max_replicas for model in planned.models.values()) <= sum(n.gpus for n in nodes)
    assert planned.images.cpus * planned.images.max_replicas <= sum(node.cpus for node in nodes if not node.gpus)


def test_the_launcher_file_passes_rays_schema_and_installs_nothing():
    prepared = prepare_config(LAUNCHER)
    validate_config(prepared)
    assert prepared["head_setup_commands"] == prepared["worker_setup_commands"] == []
    for commands in ("head_start_ray_commands", "worker_start_ray_commands"):
        assert "--disable-usage-stats" in prepared[commands][-1]


def test_every_pod_has_the_secrets_the_shared_cache_and_no_usage_statistics():
    assert KUBERAY["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]
    assert KUBERAY["authOptions"] == {"mode": "token", "secretName": "modelyard"}
    for group in (KUBERAY["headGroupSpec"], *KUBERAY["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        [container], [volume, *others] = pod["containers"], pod["volumes"]
        variables = {variable["name"]: variable for variable in container["env"]}
        assert variables["RAY_USAGE_STATS_ENABLED"]["value"] == "0"
        assert all("secretKeyRef" in variables[name]["valueFrom"] for name in ("MODELYARD_API_KEY", "HF_TOKEN"))
        assert volume["persistentVolumeClaim"]["claimName"] == CLAIM["metadata"]["name"]
        mounts = [{"name": volume["name"], "mountPath": variables["HF_HOME"]["value"]}]
        if int(container["resources"]["limits"].get("nvidia.com/gpu", 0)) > 1:  # NCCL needs shared memory
            [memory] = others
            assert memory["emptyDir"]["medium"] == "Memory"
            mounts.append({"name": memory["name"], "mountPath": "/dev/shm"})
        assert container["volumeMounts"] == mounts and len(pod["volumes"]) == len(mounts)


@pytest.mark.parametrize(("name", "nodes"), [("gpu.yaml", launcher_nodes), ("rayservice.yaml", kuberay_nodes)])
def test_the_large_models_ranks_wait_for_a_node_that_holds_them_all(name, nodes):
    [application] = SERVE_CONFIGS[name]["applications"]
    assert application["deployments"] == [{"name": "large", "placement_group_strategy": "STRICT_PACK"}]
    large = plan(parse_settings(args_of(name)), list(nodes())).models["large"]
    assert large.ranks == 4 and any(large.fits([node]) for node in nodes())


def test_the_image_is_made_of_files_and_extras_that_exist():
    dockerfile = (CLUSTER / "Dockerfile").read_text()
    copied = {path for line in re.findall(r"^COPY (.*)", dockerfile, re.MULTILINE) for path in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (CLUSTER / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / path).exists() for path in copied)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.search(r"ARG EXTRAS=(.*)", dockerfile)[1].split(",")) <= set(extras)
    assert "RAY_USAGE_STATS_ENABLED=0" in dockerfile
