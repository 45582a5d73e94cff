"""The shipped cluster.yaml under the real `ray up`. Host 1 is the head, 2 and 3 are workers, and 9 is the laptop."""

import yaml

from benchmarks.lab import ROOT

ALL = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]


def ray_up(lab, folder, hosts):
    """Only the addresses, the login, the CPU counts and the install step differ from what is shipped."""
    config = yaml.safe_load((ROOT / "cluster.yaml").read_text())
    config["provider"] |= {"head_ip": ALL[0], "worker_ips": ALL[1:]}
    config["auth"] = {"ssh_user": "root", "ssh_private_key": "~/key"}
    config["setup_commands"] = ["test -f ~/raymx/pyproject.toml"]
    for role in ("head", "worker"):
        commands = config[f"{role}_start_ray_commands"]
        commands[:] = [each + " --num-cpus=1" * ("ray start" in each) for each in commands]
    (folder / "cluster.yaml").write_text(yaml.safe_dump(config))
    for host in (*hosts, 9):
        lab.run(f"host_up {host}")
    ray(lab, folder, "up -y --no-config-cache")


def ray(lab, folder, command, arguments="", code=0):
    return lab.on(9, f"cd {ROOT} && timeout 200 ray {command} {folder}/cluster.yaml {arguments}", code)
