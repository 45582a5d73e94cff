"""The checkpoint folder: its lock, and storage that fills up, fails, stalls or vanishes."""

import builtins
import errno
import os
import shutil
import socket
import threading
import time
import uuid

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import raymx
from raymx import events
from raymx.checkpoint import folder, lock
from raymx.checkpoint.archive import Archive
from raymx.checkpoint.journal import PART_BYTES, read_journal
from raymx.checkpoint.writer import Writer
from tests.support import eventually, nets
from tests.support.nets import at_step, local, of_kind
from tests.support.oracle import assert_same_bits
from tests.support.runs import X, assert_same_run, run, steps_in, stop_after, y
from tests.support.simulation import NoCluster


@pytest.fixture(scope="module")
def calm():
    return run()


def test_a_second_run_is_refused_while_the_first_lives(tmp_path, calm):
    def intrude():
        with pytest.raises(raymx.CheckpointError, match=f"another run \\(pid {os.getpid()}"):
            run(tmp_path)

    assert_same_run(run(tmp_path, callbacks=at_step(5, intrude)), calm)


def test_an_unwritable_path_fails_before_step_1(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(raymx.CheckpointError, match="cannot write checkpoints to"):
        run(tmp_path / "file/run", fleet=NoCluster())


@pytest.fixture
def disk(monkeypatch):
    """While `disk.is_set()`, state.params is written to the kernel's device that is always full."""
    full = threading.Event()
    monkeypatch.setattr(
        folder,
        "open",
        lambda path, mode: builtins.open("/dev/full" if full.is_set() and "state" in path else path, mode),
        raising=False,
    )
    return full


def test_a_full_disk_is_reported_and_retried_while_training_goes_on(tmp_path, calm, disk):
    def watch(event):
        if isinstance(event, events.CheckpointFailed):
            assert os.strerror(errno.ENOSPC) in event.reason and (tmp_path / "step-000004/manifest.json").exists()
            disk.clear()

    fill = at_step(7, lambda: eventually((tmp_path / "raymx.json").exists) and disk.set())
    result = run(raymx.Checkpoints(tmp_path, keep=1), callbacks=[fill, watch])
    assert of_kind(result.events, events.CheckpointFailed) and steps_in(tmp_path) == ["step-000012"]
    assert_same_run(result, calm)


def test_fit_does_not_return_with_its_last_checkpoint_unwritten(tmp_path, disk):
    trainer = local(nets.mlp(), checkpoint=tmp_path)
    disk.set()
    with pytest.raises(raymx.CheckpointError, match="last checkpoint is not written.*No space"):
        trainer.fit(X, y, num_epoch=2)
    assert_same_bits(trainer.model, local(nets.mlp()).fit(X, y, num_epoch=2).model)
    assert steps_in(tmp_path) == []


@pytest.fixture
def s3(monkeypatch):
    """Storage options for an S3 server on loopback, and a switch that makes it answer 403."""
    import boto3
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    outage = threading.Event()
    moto = DomainDispatcherApplication(create_backend_app)

    def app(environ, respond):
        return (respond("403 Forbidden", []), [])[1] if outage.is_set() else moto(environ, respond)

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.port}"
    bucket = f"runs-{server.port}"
    boto3.client("s3", "us-east-1", endpoint_url=url, aws_access_key_id="k", aws_secret_access_key="s").create_bucket(
        Bucket=bucket
    )
    monkeypatch.setattr(lock, "RENEW_S", 0.2)
    monkeypatch.setattr(lock, "EXPIRES_S", 1.5)
    options = {"endpoint_url": url, "key": "k", "secret": "s", "client_kwargs": {"region_name": "us-east-1"}}
    yield (lambda **more: raymx.Checkpoints(f"s3://{bucket}/a", storage_options=options, **more)), outage
    server.shutdown()


def test_s3_resumes_prunes_and_outlasts_an_outage(s3, calm):
    settings, outage = s3
    run(settings(keep=1), callbacks=stop_after(5))
    result = run(
        settings(keep=1),
        callbacks=[
            at_step(7, outage.set),
            lambda event: outage.clear() if isinstance(event, events.CheckpointFailed) else None,
        ],
    )
    assert of_kind(result.events, events.CheckpointFailed)
    assert_same_run(result, calm)
    bucket = folder.Folder(settings().path, settings().storage_options)
    assert sorted(bucket.names()) == ["events.jsonl", "raymx.json", "step-000012"]
    assert bytes(bucket.read("events.jsonl")).count(b"FitStarted") == 2
    assert run(settings(resume=False), num_epoch=1).steps == 4 and bucket.names("earlier-1", "step-000012")


def test_on_s3_a_live_run_is_not_joined_and_a_dead_one_blocks_nothing(s3):
    settings, _ = s3
    first = Archive(settings())
    with pytest.raises(raymx.CheckpointError, match=f"another run .* on {socket.gethostname()}"):
        run(settings())
    bucket = folder.Folder(settings().path, settings().storage_options)
    lease = bytes(bucket.read_range("lock.json", 0, 1000))
    first.close()
    bucket.write([lease], "lock.json")  # As if it was killed: its lease stays, and is no longer renewed.
    assert run(settings(), num_epoch=1).steps == 4


def test_the_lease_does_not_race_with_its_own_renewals(s3, monkeypatch):
    settings, _ = s3
    monkeypatch.setattr(lock, "RENEW_S", 0.001)
    result = run(settings(every_steps=1), num_epoch=2)
    assert len(of_kind(result.events, events.CheckpointSaved)) == 8
    assert not of_kind(result.events, events.CheckpointFailed)


@pytest.fixture
def once_saved(monkeypatch):
    """Makes a callback that acts after step 6, when the first epoch's checkpoint is written and tidied up after."""
    writers = []
    submit = Writer.submit
    monkeypatch.setattr(Writer, "submit", lambda writer, *item: writers.append(writer) or submit(writer, *item))

    def callback(action):
        return at_step(6, lambda: eventually(lambda: writers and not writers[0].is_busy) and action() and None)

    return callback


@pytest.mark.parametrize(
    "remove",
    [shutil.rmtree, lambda path: path.rename(path.with_name("moved")), lambda path: (path / "lock.json").unlink()],
    ids=["deleted", "moved", "lock deleted"],
)
def test_a_run_notices_that_its_folder_or_lock_has_gone_and_locks_again(remove, tmp_path, calm, once_saved):
    path = tmp_path / "run"

    def intrude(event):
        if isinstance(event, events.CheckpointFailed):
            with pytest.raises(raymx.CheckpointError, match="another run"):
                run(path)

    result = run(path, callbacks=[once_saved(lambda: remove(path)), intrude])
    (failed,) = of_kind(result.events, events.CheckpointFailed)
    assert "was deleted, moved or taken over" in failed.reason
    assert_same_run(run(path), calm)


def test_a_run_whose_folder_another_has_taken_writes_there_no_more(tmp_path, once_saved):
    path = tmp_path / "run"

    def start_over():
        shutil.rmtree(path)
        run(path, seed=1, num_epoch=1)

    with pytest.raises(raymx.CheckpointError, match="another run has written there since"):
        run(path, callbacks=once_saved(start_over))
    assert steps_in(path) == ["step-000004"]
    assert (path / "events.jsonl").read_text().count('"FitStarted"') == 1


class Bucket(MemoryFileSystem):
    """An object store in memory that can be made to stall."""

    protocol = "bucket"
    is_answering = threading.Event()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def ls(self, *arguments, **options):
        self.is_answering.wait()
        return super().ls(*arguments, **options)


@pytest.fixture
def bucket(monkeypatch):
    fsspec.register_implementation("bucket", Bucket, clobber=True)
    monkeypatch.setattr(lock, "RENEW_S", 0.2)
    Bucket.is_answering.set()
    yield f"bucket://{uuid.uuid4().hex}"
    Bucket.is_answering.set()


@pytest.mark.parametrize("stalls_at", [0, 11], ids=["at the start", "at the end"])
def test_a_wait_for_storage_is_an_event_and_has_a_limit(stalls_at, bucket):
    seen = []
    if not stalls_at:
        Bucket.is_answering.clear()
    with pytest.raises(raymx.CheckpointError, match="gave up waiting for storage to .* timeout_s=1 s"):
        callbacks = [seen.append, at_step(stalls_at, lambda: time.sleep(0.2) or Bucket.is_answering.clear())]
        run(raymx.Checkpoints(bucket, timeout_s=1), callbacks=callbacks)
    assert of_kind(seen, events.Waiting)[0].what.startswith("storage to")


@pytest.mark.parametrize("kind", ["disk", "object store"])
def test_a_late_epoch_writes_no_more_than_an_early_one(kind, bucket, tmp_path, monkeypatch):
    path = tmp_path if kind == "disk" else bucket
    sizes = []
    write = folder.Folder.write

    def measured(place, *given):
        written = write(place, *given)
        if place.path() == folder.Folder(path).path():  # A writer that another test has stalled may wake up now.
            sizes.append(written["bytes"])
        return written

    monkeypatch.setattr(folder.Folder, "write", measured)
    local(nets.one_weight(), 1, checkpoint=path).fit(np.ones((1, 1)), num_epoch=250)
    quarter = len(sizes) // 4
    assert sum(sizes[-quarter:]) < 1.3 * sum(sizes[quarter : 2 * quarter]) and max(sizes) < 2 * PART_BYTES
    records = read_journal(folder.Folder(path))
    assert [record["epoch"] for record in records if record["event"] == "EpochDone"] == list(range(250))
