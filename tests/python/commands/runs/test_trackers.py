"""TensorBoard and W&B get a run's metrics, and can neither hold it up nor cost it."""

import gzip
import http.server
import json
import os
import threading
import time

import pytest

from commands.runs.test_train_command import job, metrics, run_as_ranks
from overspill._commands.cli import launch
from overspill._commands.runs import trackers
from processes import DEADLINE, command, succeed

PROJECT = {"name": "project", "entity": {"name": "team"}}
#: The client takes from it what each of its queries asks for.
ANSWER = {
    "viewer": {"id": "1", "entity": "team", "username": "team"},
    "model": {"id": "1", "bucket": None, **PROJECT},
    "upsertBucket": {"bucket": {"id": "1", "name": "run", "project": PROJECT}, "inserted": True},
    "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        is_query, fault = self.path.endswith("graphql"), self.server.fault
        if not is_query:
            self.server.uploads.append(body.decode())
        if fault == "never answers":
            self.server.closing.wait(DEADLINE)
            return
        fails = fault == "fails always" or (fault == "fails uploads" and not is_query)
        reply = json.dumps({"data": ANSWER} if is_query else {}).encode()
        self.send_response(503 if fails else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(scratch, monkeypatch):
    """A W&B server on this machine. The client contacts nothing else, and reads no real login."""
    pytest.importorskip("wandb")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.uploads, server.closing = None, [], threading.Event()
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {"BASE_URL": url, "API_KEY": "0" * 40, "ERROR_REPORTING": "false"}
        settings |= {f"X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
        settings["X_STATS_COREWEAVE_METADATA_BASE_URL"] = url
        settings |= {f"{name}_DIR": scratch / "settings" for name in ("CONFIG", "CACHE", "DATA")}
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", str(value))
        monkeypatch.setenv("NETRC", str(scratch / "netrc"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def words(tiny, text, scratch):
    return [*job(tiny, text, scratch), "--steps", 3, "--report-to", "wandb"]


def test_a_healthy_server_gets_every_loss(server, words, scratch):
    said = succeed(*words).err
    assert "may miss" not in said and "W&B shows the run at http://127.0.0.1" in said
    assert all(repr(row["loss"]) in "".join(server.uploads) for row in metrics(scratch))


def test_both_get_the_metrics_offline(server, words, scratch, monkeypatch):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.delenv("WANDB_API_KEY")
    succeed(*words, "tensorboard")
    losses = [row["loss"] for row in metrics(scratch)]
    board = events.EventAccumulator(str(scratch / "tensorboard")).Reload().Scalars("loss")
    assert [(each.step, each.value) for each in board] == list(enumerate(losses, 1))
    (log,) = scratch.glob("wandb/offline-run-*/*.wandb")
    assert all(repr(loss).encode() in log.read_bytes() for loss in losses)


def with_little_patience():
    trackers._SECONDS_TO_FINISH = 5


@pytest.mark.parametrize("fault", ["fails uploads", "fails always", "never answers"])
def test_a_server_that_fails_costs_only_its_own_records(fault, server, words, scratch):
    server.fault = fault
    said = run_as_ranks(1, words, scratch, 0, with_little_patience)
    assert (scratch / "model/model.safetensors").exists() and len(metrics(scratch)) == 3
    assert said.count("wandb may miss some steps") == 1
    assert bool(server.uploads) == (fault == "fails uploads")


def with_a_tracker_that_waits_for_the_model():
    def send(out, position, rows):
        while not (out / "model/model.safetensors").exists():
            time.sleep(0.01)
        raise RuntimeError(f"It began at step {position.step}, with {len(list(rows))} rows.")

    trackers._to_tensorboard = send


def test_neither_the_steps_nor_the_export_wait_for_a_tracker(tiny, text, scratch):
    pytest.importorskip("tensorboard")
    words = [*job(tiny, text, scratch), "--steps", 3, "--report-to", "tensorboard"]
    said = run_as_ranks(1, words, scratch, 0, with_a_tracker_that_waits_for_the_model)
    assert "It began at step 0, with 3 rows." in said


def test_no_login_is_refused_before_the_data_is_read(server, words, scratch, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    result = command(*words)
    assert result.status == 2 and "Run wandb login" in result.err
    assert not (scratch / "tokens").exists()


def test_ranks_get_no_input(scratch, monkeypatch):
    """They are in the background, where the kernel stops a process that reads the terminal."""
    (rank := scratch / "rank").write_text('#!/bin/sh\n[ "$(readlink /proc/$$/fd/0)" = /dev/null ]')
    rank.chmod(0o700)
    monkeypatch.setattr("sys.executable", str(rank))
    before = os.dup(0)
    try:
        with rank.open() as other_input:
            os.dup2(other_input.fileno(), 0)
        assert launch.run_ranks(2, []) == (0, "")
    finally:
        os.dup2(before, 0)
        os.close(before)
