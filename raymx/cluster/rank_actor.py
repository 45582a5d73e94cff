"""The Ray actor that hosts a rank."""

import ray

from raymx.cluster.actor import here
from raymx.cluster.actor_config import ActorConfig, RankTask
from raymx.cluster.rank_host import RankHost


class RankActor:
    def run(self, config: ActorConfig, task: RankTask) -> None:
        RankHost().run(config, task, here(config.name), ray_environment(), relays_output=True)


def ray_environment() -> dict[str, str]:
    """What leads another process to this Ray."""
    context = ray.get_runtime_context()
    return {"RAY_ADDRESS": context.gcs_address, "RAY_NAMESPACE": context.namespace}
