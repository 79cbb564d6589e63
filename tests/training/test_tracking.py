"""The real W&B client, offline. Its log is read back from disk."""

import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from helpers import finish, run, start, stop_at
from mini_transformer.storage.folder import RunFolder


def logged(folder, part=0):
    path = sorted(folder.path.glob("wandb/offline-run-*/*.wandb"))[part]
    log, at, data = path.read_bytes(), 7, b""
    while at < len(log):  # LevelDB's log format: fragments with 7-byte headers, in blocks of 32 KiB
        _, length, kind = struct.unpack_from("<IHB", log, at)
        data, at = data + log[at + 7 : at + 7 + length], at + 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # a whole record, or its last fragment
            yield Record.FromString(data)
            data = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_each_job_of_a_multirun_is_mirrored_with_its_true_exit_code(tiny):
    finish(start("train", "-m", *tiny, "optim.lr=0.01,1e30", "wandb.mode=offline", "wandb.group=pair"), 3)
    good, bad = sorted(map(RunFolder, Path("runs").iterdir()), key=lambda folder: folder.config.optim.lr)
    for folder, code in (good, 0), (bad, 3):
        records = list(logged(folder))
        started = next(record.run for record in records if record.HasField("run"))
        history = [values(record.history.item) for record in records if record.HasField("history")]
        summary = values(item for record in records for item in record.summary.update)
        assert (started.run_id, started.run_group) == (folder.about["id"], "pair")
        assert values(started.config.update)["optim"]["lr"] == folder.config.optim.lr
        assert history[0]["loss"] == folder.metrics[0]["loss"]
        assert [row["_step"] for row in history if "loss" in row] == [row["step"] for row in folder.metrics]
        assert summary["event_list"] == folder.events
        assert summary["ffn_share"] == folder.result.ffn_share
        assert any("events/diverged" in row for row in history) == bool(code)
        assert [record.exit.exit_code for record in records if record.HasField("exit")] == [code]


def test_a_resumed_offline_run_asks_to_continue_the_first(make):
    stop_at(config := make("wandb.mode=offline", "train.steps=5"), 2)
    records = list(logged(folder := run(config), part=1))
    started = next(record.run for record in records if record.HasField("run"))
    assert started.resume and started.run_id == folder.about["id"]
    assert [values(record.history.item)["_step"] for record in records if record.HasField("history")] == [3, 4, 5]


def test_training_goes_on_when_wandb_fails(make, capsys):
    assert run(make("wandb.mode=offline", "wandb.project=not/allowed")).result.status == "finished"
    assert "W&B failed" in capsys.readouterr().out


@pytest.mark.real_workers
def test_a_study_passes_on_its_workers_warning_once(cli, tiny):
    study = "study.variants=[relu]", "study.lrs=0.01", "study.seeds=2", "study.workers=1"
    status, out, _ = cli("study", *study, *tiny, "wandb.mode=offline", "wandb.project=not/allowed")
    assert status == 0 and out.count("W&B failed") == 1


class Server(BaseHTTPRequestHandler):
    """It takes no uploads. With `answers`, it lets a run begin."""

    answers = False

    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"])).lower()
        begins_a_run = "graphql" in self.path and (b"viewer" in asked or b"bucket" in asked)
        bucket = {"id": "1", "name": "run", "project": {"name": "p", "entity": {"name": "me"}}}
        data = {"viewer": {"id": "1", "entity": "me"}, "model": {"bucket": None}, "upsertBucket": {"bucket": bucket}}
        body = json.dumps({"data": data}).encode()
        self.send_response(200 if Server.answers and begins_a_run else 503)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as stand_in:
        threading.Thread(target=stand_in.serve_forever, daemon=True).start()
        yield {"WANDB_BASE_URL": f"http://127.0.0.1:{stand_in.server_port}", "WANDB_API_KEY": "0" * 40}
        stand_in.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(("answers", "message"), [(False, "W&B did not connect"), (True, "has not finished uploading")])
def test_an_outage_costs_a_bounded_wait(tiny, server, monkeypatch, answers, message):
    monkeypatch.setattr(Server, "answers", answers)
    out = finish(start("train", "-m", *tiny, "seed=0" if answers else "seed=0,1", "wandb.mode=online", **server))
    assert out.count(message) == 1
    for folder in map(RunFolder, Path("runs").iterdir()):
        assert folder.result.status == "finished"
        assert answers or any(record.HasField("exit") for record in logged(folder))
