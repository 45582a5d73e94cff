"""Every use of a private Ray name. The tests on real Ray go through each one, and fail when it moves."""

import contextlib
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any
from unittest import mock

import psutil
import ray
from ray._common.utils import get_ray_address_file
from ray._private import node, parameter, ray_constants, services, state, utils
from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental import internal_kv

from raymx import shipping

HEAD_RESOURCE = "node:__internal_head__"


def _reduce_reference(reference: Any) -> Any:
    """Under any pickler but Ray's, a reference loses its owner's address, and `ray.get` of it waits for ever."""
    ray._private.worker.global_worker.get_serialization_context()  # It registers Ray's reducers.
    return ray.cloudpickle.CloudPickler.dispatch[ray.ObjectRef](reference)


shipping.reducers[ray.ObjectRef] = _reduce_reference


def running_cluster() -> str | None:
    """The address that `ray.init()` would connect to."""
    address = services.get_ray_address_from_environment(None, None)  # type: ignore[arg-type]
    return None if address == "local" else address


@contextlib.contextmanager
def starting_in_private(*, relays_output: bool) -> Iterator[None]:
    """While this lasts, `ray.init` starts a Ray that listens on loopback and lacks the processes that call out.

    The dashboard's process asks cloud metadata addresses where it is, and no setting stops that.
    """
    plain_params: Any = parameter.RayParams

    def without_monitors(**options: Any) -> Any:
        return plain_params(**(options | {"no_monitor": True, "include_log_monitor": relays_output}))

    with (
        mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(node.Node, "start_api_server", lambda *args, **kwargs: None),
        mock.patch.object(parameter, "RayParams", without_monitors),
        mock.patch.object(services, "start_ray_process", partial(_start_process, services.start_ray_process)),
        mock.patch.object(utils, "get_dashboard_dependency_error", ImportError),  # It would import them all.
    ):
        yield


def _start_process(plain: Any, command: list[str], kind: str, **options: Any) -> Any:
    """Starts the raylet without the dashboard's agent, whose imports it would await for over a second.

    A raylet insists on some agent, and ends with it. `cat` lasts as long as its pipe from the raylet, and through
    Ctrl-C. The shell swallows the flags that the raylet adds. A port of -1 means no service.
    """
    if kind != ray_constants.PROCESS_TYPE_RAYLET:
        return plain(command, kind, **options)
    flags = dict(word.split("=", 1) for word in command if "=" in word)
    raylet: Any = ray._raylet
    for name in ("METRICS_AGENT_PORT_NAME", "METRICS_EXPORT_PORT_NAME", "DASHBOARD_AGENT_LISTEN_PORT_NAME"):
        raylet.persist_port(flags["--session_dir"], flags["--node_id"], getattr(raylet, name), -1)
    process = plain([*command, "--dashboard_agent_command=sh -c \"trap '' INT; exec cat\""], kind, **options)
    import_module("ray._common.pydantic_compat")  # The first `ray.put` needs it, and a core is free now.
    with contextlib.suppress(TimeoutError):  # Ray's own wait follows, but looks only once a second.
        services.wait_for_node(flags["--gcs-address"], flags["--store_socket_name"], timeout=5)
    return process


def without_notices() -> contextlib.AbstractContextManager[Any]:
    """While this lasts, `ray.init` leaves out the thread that prints a page for each dead actor."""
    return mock.patch.object(ray._private.worker, "listen_error_messages", lambda *args: None)


def forget_token() -> None:
    """Ray reads its token once for each process, and the next cluster may have another."""
    raylet: Any = ray._raylet
    if ray.__version__.startswith("2.60."):  # Tokens are off unless the environment says so, which it read on import.
        raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


def own_node() -> Any:
    """Another object after each `ray.init`."""
    return ray._private.worker._global_node


def node_pids() -> list[int]:
    """The processes that `ray.init` has started here."""
    started = own_node()
    return [info.process.pid for infos in started.all_processes.values() for info in infos] if started else []


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def free_resources() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def has_launched_nodes() -> bool:
    """Whether the newer autoscaler runs, and it or KubeRay has started any node. Only they give a node these names."""
    gcs = internal_kv.internal_kv_get_gcs_client()
    if not is_autoscaler_v2(gcs_client=gcs, fetch_from_server=True):
        return False
    return any(each.instance_id or each.ray_node_type_name for each in get_cluster_resource_state(gcs).node_states)


def request_through_ray_data(bundles: list[dict[str, float]], expires_s: float) -> bool:
    """Once Ray Data has run on a cluster, its actor overwrites the request to the autoscaler with those that it holds.

    Returns False if there is no such actor. It would set the bundles aside, and so leave Ray Data no CPUs, unless they
    are for a "subcluster" without nodes. To the autoscaler, that selector means any node.
    """
    try:
        coordinator: Any = ray.get_actor("AutoscalingCoordinator", namespace="AutoscalingCoordinator")
    except ValueError:
        return False
    if bundles:
        selector = {"ray-subcluster": "!raymx"}
        sent = coordinator.request_resources.remote("raymx", bundles, expires_s, subcluster_selector=selector)
    else:
        sent = coordinator.cancel_request.remote("raymx")
    try:
        ray.get(sent, timeout=2)
    except ray.exceptions.RayError:
        return False
    return bool(bundles)  # A request that was made directly is withdrawn directly too.


def session_folder() -> str:
    """Where Ray keeps its logs and sockets on this node."""
    return own_node().get_session_dir_path()


def gpus_of_this_node() -> list[str] | None:
    """The CUDA_VISIBLE_DEVICES that this node's Ray was started with, if any."""
    return ray._private.worker.global_worker.original_visible_accelerator_ids.get("GPU")


def address_file() -> str:
    """Where `ray start` leaves its cluster's address."""
    return get_ray_address_file(None)


def is_on_head() -> bool:
    own = ray.get_runtime_context().get_node_id()
    return any(each["NodeID"] == own and HEAD_RESOURCE in each["Resources"] for each in ray.nodes())


def is_in_a_task() -> bool:
    """Whether this process is one of Ray's workers, as a Tune trial is."""
    return ray._private.worker.global_worker.mode == ray.WORKER_MODE


def autoscaler_status() -> str:
    """What the older autoscaler last reported, as JSON; empty if none runs."""
    return (internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or b"").decode()


def was_launched() -> bool:
    """Whether the head on this machine runs an autoscaler with a cluster file, as after `ray up`."""
    commands = (process.info["cmdline"] or () for process in psutil.process_iter(["cmdline"]))
    session = session_folder()
    return any(
        any(word.startswith("--autoscaling-config") for word in words) and any(session in word for word in words)
        for words in commands
    )
