"""What every family states about itself."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

if TYPE_CHECKING:
    from deployments.config import ModelSettings

Interface = Literal["generate", "embed", "classify", "handler"]
# The settings of a model that every family reads.
COMMON_SETTINGS = frozenset(
    {"family", "source", "revision", "trust_remote_code", "compile", "max_queue"}
    | {"gpus", "cpus", "threads", "accelerator_type", "autoscaling"}
)


class Family:
    """A subclass is the Serve class of its models, and its class attributes describe the family to all other code.

    The config, the API and the worker all read that description. So a family's file imports Ray, torch and the
    packages above this one only inside the methods that run in a replica.

    app.py binds the class to its ModelRelease. The ingress calls its methods, through serving/remote.py.
    """

    name: ClassVar[str]  # the value of `family` in a config
    interface: ClassVar[Interface]  # which requests it answers; api/interfaces.py has the routes of each
    auto_class: ClassVar[str | None] = None  # the class of transformers that loads it
    auto_mapping: ClassVar[str | None] = None  # the name of transformers' table of the types that this class loads
    pipeline_tag: ClassVar[str | None] = None  # the Hub's name for its task
    encoder_decoder: ClassVar[bool] = False
    reads_media: ClassVar[bool] = False  # takes images and video, so it needs a processor and the image pool
    pools: ClassVar[bool] = False  # gives one vector for each text, and so needs no key/value cache
    runs_own_code: ClassVar[bool] = False  # needs its whole repository, and answers POST /models/NAME alone

    @classmethod
    def check_settings(cls, model: "ModelSettings") -> None:
        """Raises ValueError for a setting that would have no effect on this family."""
        raise NotImplementedError

    @classmethod
    def concurrency(cls, model: "ModelSettings") -> int:
        """How many requests one replica works on at once."""
        return model.max_batch

    @classmethod
    def autoscaling_target(cls, model: "ModelSettings") -> float:
        """The ongoing requests at one replica above which Serve adds another."""
        return max(1, 0.75 * model.max_batch)  # growing before the batch is full leaves the new replica time to load

    async def reconfigure(self, user_config: dict[str, Any]) -> None:
        """Serve requires it. `user_config` has the model's `adapters`, and `retries`, which is only for Serve."""
