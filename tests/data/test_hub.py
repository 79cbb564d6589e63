"""The real Hub client, against a local stand-in for the Hub."""

import errno
import fcntl
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import datasets
import pytest
from huggingface_hub import constants

from mini_transformer import InputError, load_config
from mini_transformer.data.cache import prepare
from mini_transformer.data.tokenizer import pretrained_file


class Hub(BaseHTTPRequestHandler):
    status, commit = 200, "a" * 40

    def do_GET(self):
        body = json.dumps({"id": "some/text", "sha": "f" * 40 if self.path.endswith("/v1") else Hub.commit}).encode()
        self.send_response(Hub.status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """A dataset's text is its commit."""

    def load_dataset(name, subset, revision, streaming):
        if subset == "broken":
            raise OSError("cut off")
        return {"train": datasets.Dataset.from_dict({"text": [f"{i} {revision}" for i in range(200)]})}

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets, "load_dataset", load_dataset)
        yield
        server.shutdown()


def letter(*settings):
    corpus = prepare(load_config(["data.hub=some/text", "tokenizer=bytes", "data.cache_dir=cache", *settings]))
    return corpus.tokenizer.decode(corpus.tokens("train")[10:11].tolist())


def test_each_text_stays_usable_offline_at_its_own_commit(monkeypatch, capsys):
    assert letter("data.subset=small") == "a"
    monkeypatch.setattr(Hub, "commit", "b" * 40)
    assert letter("data.subset=large") == "b" and letter("data.revision=v1") == "f"
    with pytest.raises(InputError, match="cut off"):
        letter("data.subset=broken")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (letter("data.subset=small"), letter("data.subset=large"), letter("data.revision=v1")) == ("a", "b", "f")
    assert "out of reach" in capsys.readouterr().out
    with pytest.raises(InputError, match="needs the network once"):
        letter("data.subset=broken")


@pytest.mark.parametrize(("status", "message"), [(401, "hf auth login"), (403, "hf auth login"), (404, "no such id")])
def test_a_refusal_names_its_cause(monkeypatch, status, message):
    monkeypatch.setattr(Hub, "status", status)
    for ask in letter, lambda: pretrained_file("some/tokenizer"):
        with pytest.raises(InputError, match=message):
            ask()


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_disk_without_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert letter() == "a"
