"""A submitted run on a cluster from the real `ray up`, through the loss of its client, its driver and the head."""

import json
import re

import pytest
import yaml

from tests.support import eventually
from tests.support.hosts import ALL, ray, ray_up
from tests.support.submitted import TRAINER, digests_in, resumed_steps

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900)]


def test_a_run_outlives_its_client_its_driver_a_frozen_node_a_power_cut_and_the_head(lab, tmp_path):
    def on(host, command, code=0):
        return lab.on(host, f". ~/.bashrc; {command}", code)

    def from_laptop(command, code=0):
        name, _, rest = command.partition(" ")
        return lab.on(9, f"cd ~/project && timeout 100 raymx {name} --cluster {tmp_path}/cluster.yaml {rest}", code)

    def trains(name, restarts, hosts, driver=None):
        """Until it has taken 20 steps on just these hosts. The head's record is quicker to read than the command."""

        def status():
            found = json.loads(lab.on(1, f"cat ~/.raymx/runs/{name}/record.json"))["status"]
            is_under_way = found["state"] not in ("failed", "finished")
            assert is_under_way and found["restarts"] <= restarts, on(1, f"raymx logs {name}")
            is_there = (found["restarts"], sorted(each["host"] for each in found["workers"])) == (restarts, hosts)
            return found["state"] == "running" and is_there and found

        first = eventually(status, 150)
        last = eventually(lambda: (now := status()) and now["step"] > first["step"] + 20 and now, 60)
        assert last["driver"]["host"] == (driver or ALL[0])
        return last

    def submit_on(host, name):
        on(host, f"mkdir own && cd own && cp {tmp_path}/train.py . && raymx submit --name {name} {variables} train.py")

    def ending_of(name):
        (tmp_path / "hurry").touch()
        log = on(1, f"timeout 100 raymx logs {name} --follow")
        (tmp_path / "hurry").unlink()
        assert digests_in(log) == calm, log
        return log

    variables = f"--env HURRY={tmp_path}/hurry --env EPOCHS=40 --env OMP_NUM_THREADS=1"
    for name in ("train.py", "calm.py"):
        (tmp_path / name).write_text(TRAINER.replace("(1, 2), slices=2", "(1, 3), slices=3"))
    ray_up(lab, tmp_path, [1, 2, 3])
    calm = digests_in(lab.on(9, f"HURRY=/ EPOCHS=40 OMP_NUM_THREADS=1 python {tmp_path}/calm.py"))
    assert "No problems found" in on(1, "raymx doctor ~/ray_bootstrap_config.yaml")  # It waits for the hosts.

    # A node freezes with the driver on it, and wakes once the head has taken the run over.
    submit_on(2, "frozen")
    trains("frozen", 0, ALL, driver=ALL[1])
    lab.run("host_freeze 2")
    trains("frozen", 1, [ALL[0], ALL[2]])
    lab.run("host_thaw 2")
    eventually(lambda: "raymx-driver" not in lab.on(2, "ps -e -o comm"), 90)
    assert len(resumed_steps(ending_of("frozen"))) == 1

    # The driver's host has a power cut, and is replaced as the manual says.
    submit_on(3, "cut")
    before = trains("cut", 0, ALL, driver=ALL[2])
    lab.run("host_kill 3")
    trains("cut", 1, ALL[:2])
    config = yaml.safe_load((tmp_path / "cluster.yaml").read_text())
    config["provider"]["worker_ips"] = [ALL[1], "10.77.0.4"]
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
    lab.run("host_up 4")
    ray(lab, tmp_path, "up -y --no-config-cache --no-restart")
    hosts = [*ALL[:2], "10.77.0.4"]
    trains("cut", 1, hosts)
    assert resumed_steps(ending_of("cut"))[0] > before["step"] - 30

    # From a laptop, which is then shut.
    lab.on(9, f"mkdir project && cp {tmp_path}/train.py project && echo KEY=1 > project/.env")
    assert "train has started" in from_laptop(f"submit {variables} train.py")
    assert lab.on(1, "ls -A ~/.raymx/runs/train/files").split() == ["train.py"]
    assert [each["state"] for each in json.loads(from_laptop("list --json"))][:2] == ["finished"] * 2
    assert "there is no run" in from_laptop("status nothing", 2)
    lab.run("link 9 down")
    assert "refuses this token" in on(2, "RAY_AUTH_TOKEN=another timeout 60 raymx stop train", 1)
    lab.on(1, f"kill -KILL {trains('train', 0, hosts)['driver']['pid']}")
    trains("train", 1, hosts)
    eventually(
        lambda: lab.on(1, "ls ~/.raymx/checkpoints/*/stage-0/step-*/manifest.json 2>/dev/null", None).strip(), 60
    )

    # The head reboots with its disk.
    lab.run("link 9 up && cp -a $LAB/1/home $LAB/disk1 && host_kill 1 && host_up 1 && cp -a $LAB/disk1/. $LAB/1/home")
    ray(lab, tmp_path, "up -y --no-config-cache")
    eventually(
        lambda: re.search("(?s)head has started again.*resumed from", lab.on(1, "cat .raymx/runs/train/log.txt")), 90
    )
    assert re.search(r"resumed from \S+/stage-0/step-\d+", ending_of("train"))
    assert [lab.run(f"strays {host}").strip() for host in (1, 2, 4)] == ["0"] * 3
