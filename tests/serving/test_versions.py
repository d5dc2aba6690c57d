"""What serving/versions.py relies on in Ray's private code. test_releases.py shows the effect on a live cluster."""

from unittest.mock import patch

from ray import serve
from ray.serve._private.build_app import build_app
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args

from deployments.serving.versions import with_version


class Model:
    def __init__(self, *others):
        pass


def stored(application):
    """Each deployment as the controller stores it, after the steps that follow a builder."""
    found = {}
    for deployment in build_app(application, name="app", make_deployment_handle=lambda *_: None).deployments:
        with patch("ray.get_runtime_context"):
            arguments = get_deploy_args(
                deployment.name,
                deployment._replica_config,
                deployment_config=deployment._deployment_config,
                version="a hash of all args",
            )
        found[deployment.name] = deploy_args_to_deployment_info(**arguments, app_name="app")
    return found


def test_a_deployment_keeps_its_own_version_and_its_options():
    own = with_version(serve.deployment(Model, name="own", max_ongoing_requests=7, max_surge_percent=1), "v1")
    found = stored(serve.deployment(Model, name="plain").bind(own.bind()))
    assert {name: info.version for name, info in found.items()} == {"own": "v1", "plain": "a hash of all args"}
    config = found["own"].deployment_config
    assert (config.max_ongoing_requests, config.max_surge_percent) == (7, 1)
