"""Runs `raymx launch` as a user would, and kills its processes at random moments."""

import random
import re
import subprocess
import sys
import time

import psutil

from tests.support.loops import actors_of

SURVIVED = "(?:All ranks start again|It starts again|lost worker-)"


def members_of(process, victim):
    if victim == "worker":
        return actors_of(psutil.Process(process.pid))[0]
    mark = "raymx-rank" if victim == "rank" else "ray::Host"
    found = []
    for each in psutil.Process(process.pid).children(recursive=True):
        try:
            if mark in each.name() and each.status() != psutil.STATUS_ZOMBIE:
                found.append(each)
        except psutil.NoSuchProcess:
            pass
    return found


def launch(folder, arguments, victims=(), sign="epoch", delay_s=(1.2, 2), environment=None):
    """Each victim is killed some seconds after an attempt has printed `sign`. Returns all that was printed."""
    folder.mkdir(exist_ok=True)
    chance = random.Random(0)
    command = [sys.executable, "-m", "raymx", "launch", *map(str, arguments)]
    with open(log := folder / "launch.log", "w") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, env=environment)
    try:
        for done, victim in enumerate(victims):
            serving = ".*is cut over the workers" if victim == "worker" else ""  # One that is starting is not missed.
            while not re.search(f"(?s)^{serving}(.*{SURVIVED}){{{done}}}.*(?i:{sign})", log.read_text()):
                assert process.poll() is None, log.read_text()[-3000:]
                time.sleep(0.05)
            time.sleep(chance.uniform(*delay_s))
            chance.choice(members_of(process, victim)).kill()
        assert process.wait() == 0, log.read_text()[-3000:]
    finally:
        process.kill()
    assert len(re.findall(SURVIVED, log.read_text())) == len(victims), log.read_text()[-3000:]
    return log.read_text()
