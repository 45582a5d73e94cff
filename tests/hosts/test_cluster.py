"""Runs on several hosts, through the failures of hosts and links."""

import json
import re

import numpy as np
import pytest
import yaml

from benchmarks.lab import ROOT
from tests.support import eventually
from tests.support.hosts import ALL, ray, ray_up

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(900)]


def doctor(lab, code=None):
    return lab.on(1, ". ~/.bashrc; raymx doctor --wait-s 2 ~/ray_bootstrap_config.yaml", code)


def start_job(lab, folder):
    (folder / "status").unlink(missing_ok=True)
    (folder / "log").write_text("")
    lab.on(
        1,
        f". ~/.bashrc; cp {ROOT}/tests/hosts/{{job,layers}}.py ~ && (OMP_NUM_THREADS=1 setsid python job.py {folder} > "
        f"{folder}/log 2>&1 &)",
    )


def until(folder, servers, after=0, timeout_s=150):
    """Waits until the job trains on just these hosts."""

    def reached():
        assert "Traceback" not in (log := (folder / "log").read_text()), log
        status = (folder / "status").exists() and json.loads((folder / "status").read_text())
        return (
            status
            and status["step"] > after + 3
            and (status["servers"], status["workers"]) == (servers, len(servers))
            and status
        )

    return eventually(reached, timeout_s)


def test_ray_up_through_a_power_cut_a_cut_link_a_partition_and_the_heads_death(lab, tmp_path):
    ray_up(lab, tmp_path, [1, 2, 3])
    assert float(re.findall(r"accuracy (0\.\d+)", ray(lab, tmp_path, "submit", "examples/digits.py"))[-1]) > 0.88
    start_job(lab, tmp_path)
    status = until(tmp_path, ALL)
    assert len(re.findall(r"to 10\.77\.0\.\d: [\d,]+ Mbit/s", doctor(lab, 0))) == 6
    assert re.search(r"10\.77\.0\.2:710\d", lab.on(2, "ss -ltn"))

    lab.run("cp -a $LAB/3/home $LAB/disk3 && host_kill 3")
    status = until(tmp_path, ALL[:2], status["step"])
    lab.run("link 2 down")
    status = until(tmp_path, ALL[:1], status["step"])
    lab.run("host_up 3 && cp -a $LAB/disk3/. $LAB/3/home && link 2 up")  # It reboots with its disk.
    status = until(tmp_path, ALL, status["step"])

    lab.run("for port in v2 v3; do bridge link set dev $port isolated on; done")
    eventually(lambda: "cannot reach server" in (tmp_path / "log").read_text(), 60)
    assert "cannot reach 10.77.0.3" in doctor(lab, 1)
    lab.run("for port in v2 v3; do bridge link set dev $port isolated off; done")
    status = until(tmp_path, ALL, status["step"] + 20)
    assert sum(line.startswith("lost") for line in status["told"]) >= 6
    assert [lab.run(f"strays {host}").strip() for host in (1, 3, 9)] == ["0"] * 3

    # The head dies. A new cluster, with host 3 down, resumes.
    lab.run("for host in 1 2 3 9; do host_kill $host; done; rm -f /tmp/ray/cluster-raymx.*")
    ray_up(lab, tmp_path, [1, 2])
    start_job(lab, tmp_path)
    assert until(tmp_path, ALL[:2], status["step"])["told"][0].startswith("resumed from")
    assert (
        re.search(r"PROBLEM: 10\.77\.0\.3 has not joined.*monitor\.log", report := doctor(lab, 1))
        and report.count("PROBLEM") == 1
    )

    lab.on(1, "mkdir own && cp raymx/examples/dist_gluon.py own && echo 'import dist_gluon' > own/main.py")
    (tmp_path / "stop").touch()
    assert eventually(lambda: re.search("SAME BITS (.*)\n", (tmp_path / "log").read_text()), 120)[1] == "True"
    assert len(re.findall(r"\[[01]\] accuracy 0\.[89]", lab.on(1, ". ~/.bashrc; raymx launch -n 2 own/main.py"))) == 2
    lab.run("host_up 3")
    ray(lab, tmp_path, "down -y")
    assert "gcs_server" not in lab.on(1, "ps -e")


TAP = """
import socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 1 << 28)  # SO_RCVBUFFORCE.
tap.bind(("v2", 0))
with open(sys.argv[1], "wb", buffering=0) as file:
    while True:
        file.write(tap.recv(1 << 17))
"""
TAPPED = """
import sys, mxnet as mx, numpy as np, raymx
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=64, name="out"), name="softmax")
X = np.random.RandomState(0).rand(4096, 64).astype("float32")
store = raymx.Store(encrypt=sys.argv[2] == "True")
with raymx.Trainer(net, workers=2, kvstore=store, optimizer_params={"learning_rate": 1e-30}) as trainer:
    trainer.fit(X, np.zeros(4096), num_epoch=1, batch_size=512)  # These rows go through Ray.
    model = trainer.fit(mx.io.NDArrayIter(X + 1, np.zeros(4096), 512), num_epoch=1).model
    token = np.frombuffer(trainer._membership.fleet._wire.token, np.uint8)
np.savez(sys.argv[1], rows=X, batches=X + 1, weights=model.arg_params["out_weight"].asnumpy(), token=token[None])
"""
WRITING = """
import os, raymx
assert open("rows.csv").read() == "1,2\\n" and (raymx.rank() == 0 or not any(each[0] == "." for each in os.listdir()))
open(f"result-{raymx.rank()}", "w").write(os.getcwd())
"""


def test_a_tap_sees_no_row_weight_or_token_and_only_opened_files_travel(lab, tmp_path):
    def legible(encrypt):
        lab.run(f"(python {tmp_path}/tap.py {tmp_path}/capture >/dev/null 2>&1 & echo $! > {tmp_path}/pid)")
        lab.on(1, f". ~/.bashrc; OMP_NUM_THREADS=1 timeout 120 python {tmp_path}/job.py {tmp_path}/sent.npz {encrypt}")
        lab.run(f"kill $(cat {tmp_path}/pid)")
        capture = (tmp_path / "capture").read_bytes()
        assert len(capture) > 1 << 20 and lab.on(1, "cat ~/.ray/auth_token").strip().encode() not in capture
        sent = np.load(tmp_path / "sent.npz")
        return {name for name in sent if any(row[:32].tobytes() in capture for row in sent[name][-200:])}

    for name, text in {"tap.py": TAP, "job.py": TAPPED, "writing.py": WRITING}.items():
        (tmp_path / name).write_text(text)
    ray_up(lab, tmp_path, [1, 2])
    assert not legible(True)
    assert legible(False) == {"batches", "weights"}

    lab.on(1, f"mkdir own && cp {tmp_path}/writing.py own && echo 1,2 > own/rows.csv && echo KEY=1 > own/.env")
    lab.on(1, ". ~/.bashrc; cd own && raymx launch -n 2 writing.py")
    copy = lab.on(1, "cat own/result-1").strip()
    assert "raymx-copy" in copy and "raymx-copy" not in lab.on(1, "cat own/result-0")
    eventually(lambda: not lab.on(2, f"ls -d {copy} 2>/dev/null", None).strip())


SCALING = """
import time, mxnet as mx, numpy as np, ray, raymx
ray.init("auto")
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2), name="softmax")
with raymx.Trainer(net, workers=(2, 4)) as trainer:  # More than there is, so it must see that the cluster can grow.
    is_short = lambda param: time.sleep(0.1) or len(trainer.status().workers) < 4
    trainer.fit(np.ones((9, 3)), np.ones(9), num_epoch=10**6, batch_end_callback=is_short)
    print("NODES USED", len({each.node_id for each in trainer.status().workers}))
while sum(node["Alive"] for node in ray.nodes()) > 1:
    time.sleep(0.2)
print("RELEASED")
"""


def test_the_autoscaler_is_asked_and_released(lab, tmp_path):
    """Ray's older autoscaler, with nodes that are local processes. For the newer, Ray's wheel lacks a file."""
    kinds = {"ray.head.default": ({"CPU": 1}, 0), "big": ({"CPU": 3}, 1)}
    config = {
        "cluster_name": "scaling",
        "max_workers": 1,
        "idle_timeout_minutes": 0.05,
        "provider": {
            "type": "fake_multinode",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            name: {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": most}
            for name, (resources, most) in kinds.items()
        },
        "head_node_type": "ray.head.default",
        "upscaling_speed": 1.0,
        "auth": {},
        "file_mounts": {},
        **{
            f"{kind}_commands": []
            for kind in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
        },
        "cluster_synced_files": [],
    }
    (tmp_path / "scaling.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "scale.py").write_text(SCALING)
    settings = "RAY_FAKE_CLUSTER=1 AUTOSCALER_UPDATE_INTERVAL_S=1 RAY_enable_autoscaler_v2=0"
    lab.run("host_up 1")
    lab.on(1, "mkdir ~/.ray && echo token-of-the-test-hosts > ~/.ray/auth_token")
    lab.on(
        1,
        f"{settings} ray start --head --num-cpus=1 --include-dashboard=false "
        f"--autoscaling-config={tmp_path}/scaling.yaml",
    )
    printed = lab.on(1, f"timeout 90 python {tmp_path}/scale.py || tail -n 20 /tmp/ray/session_latest/logs/monitor.*")
    assert re.search("(?s)NODES USED 2.*RELEASED", printed), printed[-3000:]


BLACK_HOLE = """
import subprocess, mxnet as mx, numpy as np, raymx
net = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="fc"), name="softmax")
batches = [(np.random.RandomState(seed).randn(64, 500), np.arange(64) % 2) for seed in range(20)]
RULE = "ip daddr 10.77.0.2 tcp sport 7100 meta length > 1400 drop"
def cut(event):
    if isinstance(event, raymx.events.StepDone) and event.step == 5:
        table = "table inet test { chain out { type filter hook output priority 0; %s; }; }" % RULE
        subprocess.run(["nft", "-f", "-"], input=table, text=True, check=True)
with raymx.Trainer(net, workers=raymx.Workers(2, timeout_s=3), kvstore=raymx.Store(ports=(7100, 7110))) as trainer:
    result = trainer.fit(batches, num_epoch=1, callbacks=cut)
calm = raymx.Trainer(net, workers=2, local_mode=True).fit(batches, num_epoch=1)
print("SAME BITS", len({each.model.arg_params["fc_weight"].asnumpy().tobytes() for each in (result, calm)}) == 1)
"""


def test_a_link_that_passes_heartbeats_but_drops_large_packets(lab, tmp_path):
    for host, role in ((1, "--head --include-dashboard=false"), (2, f"--address={ALL[0]}:6379")):
        lab.run(f"host_up {host}")
        lab.on(host, "mkdir ~/.ray && echo token-of-the-test-hosts > ~/.ray/auth_token")
        lab.on(host, f"ray start {role} --num-cpus=1 --node-ip-address={ALL[host - 1]}")
    (tmp_path / "job.py").write_text(BLACK_HOLE)
    printed = lab.on(1, f"OMP_NUM_THREADS=1 timeout 120 python {tmp_path}/job.py")
    assert re.search("(?s)lost worker.*check the MTU.*SAME BITS True", printed), printed[-3000:]


def test_a_one_device_script_through_a_power_cut_and_the_hosts_return(lab, tmp_path):
    """The head runs the script, and no worker."""

    def until_logged(pattern):
        return eventually(lambda: re.search(f"(?s){pattern}", log.read_text()), 180)

    lab.start_ray([1, 2, 3], head_cpus=0)
    log = tmp_path / "log"
    log.touch()
    launch = "raymx launch -n 2 --data-parallel --timeout-s 3 loop_gan.py --num-epoch 100"
    lab.on(1, f"mkdir own && cp {ROOT}/examples/loop_gan.py own && cd own && (setsid {launch} > {log} 2>&1 &)")
    until_logged("epoch 4:")
    lab.run("host_kill 2")
    until_logged("lost worker.*epoch")
    lab.run("host_up 2")
    lab.on(2, "mkdir -p ~/.ray && echo token-of-the-test-hosts > ~/.ray/auth_token")
    lab.on(2, f"ray start --address={ALL[0]}:6379 --num-cpus=1 --node-ip-address={ALL[1]}")
    until_logged(r"lost worker.*worker-\d+ [^\n]* joined.*epoch")
    digest = until_logged(r"digest (\w+)")[1]
    assert re.findall(r"epoch (\d+):", log.read_text()) == list(map(str, range(100)))  # It has not noticed.
    assert "warning" not in log.read_text()
    assert digest in lab.on(1, f"cd own && {launch}")
