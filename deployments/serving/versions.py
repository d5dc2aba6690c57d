"""Gives a Serve deployment a version of its own.

Serve hashes all of `args` into the version of every deployment, so any change would restart them all. It offers no
public way around that. tests/serving/test_versions.py fails if Ray changes what this file relies on.
"""

from typing import Any

from ray import serve
from ray.serve._private.config import DeploymentConfig


class _VersionedConfig(DeploymentConfig):
    """Serve overwrites `version` after the builder has returned, and then sends the config on through `to_proto`."""

    _own_version: str = ""

    def to_proto(self) -> Any:
        proto = super().to_proto()
        proto.version = self._own_version
        return proto


def with_version(deployment: serve.Deployment, version: str) -> serve.Deployment:
    plain = deployment._deployment_config
    config = _VersionedConfig.model_construct(_fields_set=plain.model_fields_set, **plain.__dict__)
    config._own_version = version
    deployment._deployment_config = config
    return deployment
