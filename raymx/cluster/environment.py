"""What other processes get of this one's environment, and how many threads a member computes with."""

import json
import os
import re

import ray

from raymx.cluster import internals

THREADS = "OMP_NUM_THREADS"
_OF_THE_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|MAIL|HOST|HOSTNAME|PWD|OLDPWD|SHELL|SHLVL|_|TMPDIR|TEMP|TMP|DISPLAY|VIRTUAL_ENV|PYTHONHOME"
    r"|\w+_VISIBLE_DEVICES|\w*(HOST|POD|NODE)_(IP|NAME)"
    r"|(SSH|XDG|DBUS|RAY|RAYMX|CONDA|PYENV|KUBERNETES|SLURM|OMPI|PMIX?|DMLC|BASH_FUNC)_.*"
)


def portable() -> dict[str, str]:
    """This process's variables, less those that belong to its machine or that Ray has set."""
    variables = {name: value for name, value in os.environ.items() if not _OF_THE_MACHINE.fullmatch(name)}
    if _is_rays(variables.get(THREADS, "")):
        variables.pop(THREADS)
    return variables


def threads_for(cpus: float) -> str:
    """The driver's setting if the user made it, and otherwise one for each CPU."""
    value = os.environ.get(THREADS)
    return value if value and not _is_rays(value) else str(max(1, int(cpus)))


def _is_rays(value: str) -> bool:
    """Ray's launchers set the variable for the drivers that they start."""
    if job := os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR"):  # `ray job submit`, and so KubeRay's RayJob.
        return value == "1" and THREADS not in (json.loads(job).get("runtime_env") or {}).get("env_vars", {})
    if internals.is_in_a_task():
        context = ray.get_runtime_context()
        own_cpus = max(1, int(context.get_assigned_resources().get("CPU", 1)))
        return value == str(own_cpus) and THREADS not in context.runtime_env.get("env_vars", {})
    return value == "1" and os.environ.get("PYTHONWARNINGS") == "ignore"  # `ray submit` and `ray exec` export both.
