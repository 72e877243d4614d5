"""Downloads, from a stand-in for the hub on the loopback interface."""

import hashlib
import http.server
import json
import threading

import pytest
from huggingface_hub import constants

import gputensor as gt
from gputensor.models import source
from gputensor.models.tokenizer import ByteTokenizer, load_tokenizer
from tests.models import tiny
from tests.models.test_files import assert_loads_as, refusal
from tests.models.test_quantized_loading import IDS, fresh, tuned

CONFIGS = {"config.json", "generation_config.json"}


class Hub(http.server.BaseHTTPRequestHandler):
    def handle(self):
        if not self.server.down:
            super().handle()

    def do_HEAD(self):
        _, _, name, *_, filename = self.path.split("/")
        path = self.server.folder / filename
        served = (200, "") if path.is_file() else (404, "EntryNotFound")
        status, code = {
            "tiny": served,
            "mirrored": (200, "") if path.is_file() else (403, ""),
            "unlisted": (200, "") if path.is_file() else (403, ""),
            "refusing": (403, "") if filename == self.server.refused else served,
            "faltering": (400, "") if filename == "generation_config.json" else (200, ""),
            "gated": (401, "GatedRepo"),
            "blocked": (403, ""),
        }.get(name, (404, "RepoNotFound"))
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", "c" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def list_files(self):
        files = [{"rfilename": path.name} for path in self.server.folder.iterdir()]
        body = json.dumps({"id": "team/tiny", "siblings": files}).encode()
        self.send_response(403 if "/unlisted/" in self.path else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            return self.list_files()
        self.server.downloaded.add(self.path.rpartition("/")[2])
        return self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, tmp_path_factory, monkeypatch):
    """Serves `tmp_path` as the model team/tiny, to a client with an empty cache and no token."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.folder, server.downloaded, server.down = tmp_path, set(), False
    server.refused = None
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path_factory.mktemp("cache")),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    yield server
    server.shutdown()
    server.server_close()
    thread.join()


@pytest.mark.parametrize("shard_size", ["1GB", "30KB"])
def test_only_needed_files_are_downloaded_and_then_load_offline(
    hub, saved, tmp_path, monkeypatch, shard_size
):
    reference = saved("llama", max_shard_size=shard_size)
    needed = {path.name for path in tmp_path.iterdir()}
    for other in ("pytorch_model.bin", "tokenizer.json", "other.safetensors"):
        (tmp_path / other).write_text(other)
    gt.models.from_scratch("team/tiny")
    assert hub.downloaded == CONFIGS
    assert_loads_as("team/tiny", reference)
    assert hub.downloaded == needed
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads_as("team/tiny", reference)


@pytest.mark.parametrize("shard_size", ["1GB", "30KB"])
def test_a_cache_that_cannot_be_written_is_no_failure(
    hub, saved, tmp_path, monkeypatch, shard_size
):
    reference = saved("llama", max_shard_size=shard_size)
    # Root may write to any folder, but nobody can make one inside a file.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "config.json" / "cache"))
    source._temporary_cache.cache_clear()
    with pytest.warns(UserWarning, match="set HF_HOME to a writable folder"):
        assert_loads_as("team/tiny", reference)


def test_offline_without_a_cached_copy(hub, saved, monkeypatch):
    saved("llama")
    gt.models.from_scratch("team/tiny")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "cannot be reached" in refusal("team/other")
    message = refusal("team/tiny")
    assert "cannot be reached" in message and "model.safetensors" in message


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("team/unknown", "team/unknown is neither a folder nor a model"),
        ("team/not--valid", "neither a folder nor a model"),
        ("team/gated", "team/gated is gated"),
        ("team/blocked", "HTTP status 403, and the cache has no config.json; check the name"),
    ],
)
def test_refusals_by_the_hub(hub, name, message):
    assert message in refusal(name)


def test_a_dead_connection_spares_cached_models(hub, saved, monkeypatch):
    reference = saved("llama")
    gt.models.load("team/tiny")
    hub.down = True
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    assert_loads_as("team/tiny", reference)
    assert "cannot be reached" in refusal("team/other")
    assert not pauses


def test_a_mirror_may_refuse_the_files_that_it_lacks(hub, saved, tmp_path):
    reference = saved("llama")
    (tmp_path / "generation_config.json").unlink()
    assert_loads_as("team/mirrored", reference)


def test_a_file_that_the_hub_does_not_give_is_never_taken_to_be_absent(hub, saved, tmp_path):
    reference = saved("llama")
    hub.refused = "generation_config.json"
    assert "generation_config.json: Hugging Face answered with HTTP status 403" in refusal(
        "team/refusing"
    )
    assert "HTTP status 400" in refusal("team/faltering")
    assert_loads_as("team/unlisted", reference)
    ByteTokenizer().save(tmp_path)
    tiny.edit_json(tmp_path / "tokenizer.json", post_processor=None)
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    hub.refused = "chat_template.jinja"
    with pytest.raises(gt.Error, match=r"chat_template\.jinja: .* 403"):
        load_tokenizer("team/refusing")


def test_a_refusal_that_no_list_of_files_explains_is_an_error(hub, saved, tmp_path):
    saved("llama")
    (tmp_path / "generation_config.json").unlink()
    assert "generation_config.json" in refusal("team/unlisted")


def test_offline_a_file_that_was_never_asked_for_is_not_left_out_silently(hub, saved, monkeypatch):
    saved("llama")
    source.locate("team/tiny").get("config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.warns(UserWarning, match="the cache has no generation_config.json"):
        gt.models.from_scratch("team/tiny")


@pytest.mark.parametrize(("name", "shards"), [("team/tiny", 1), ("team/mirrored", 2)])
def test_pytorchs_files_serve_where_there_are_no_others(hub, tmp_path, monkeypatch, name, shards):
    tiny.save_with_torch(reference := tiny.reference("llama"), tmp_path, shards)
    assert_loads_as(name, reference)
    assert hub.downloaded == {path.name for path in tmp_path.iterdir()}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads_as(name, reference)


def test_safetensors_that_the_hub_refuses_are_not_passed_over(hub, saved, tmp_path):
    tiny.save_with_torch(saved("llama"), tmp_path)
    hub.refused = "model.safetensors"
    assert "HTTP status 403" in refusal("team/refusing")
    assert hub.downloaded == CONFIGS


@pytest.mark.parametrize("name", ["team/tiny", "team/mirrored"])
def test_an_adapter_on_the_hub(hub, tmp_path, tmp_path_factory, monkeypatch, name):
    base, ids = tmp_path_factory.mktemp("base"), gt.tensor(IDS)
    fresh().save(base)
    ByteTokenizer().save(base)
    model = tuned(gt.models.load(base, quantize="nf4"))
    gt.models.save_adapter(model, tmp_path, base)
    for offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert gt.models.load(name)(ids).tolist() == model(ids).tolist()
        assert load_tokenizer(name).encode("a") == [97]
