"""The hub's client against a mock on this machine, and its cache as it lies on disk."""

import hashlib
import itertools
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from checkpoints import random_checkpoint, write_checkpoint
from helpers import lowfp_, matmul_model, normal
from huggingface_hub import constants
from huggingface_hub.utils import _http
from tokenizers_by_hand import as_texts, byte_level

import lowfp_compiler as lowfp
from lowfp_compiler import LowfpError
from lowfp_compiler.lm.checkpoint.folder import read_checkpoint
from lowfp_compiler.lm.generation.config import GenerationConfig
from lowfp_compiler.lm.text.tokenizer import Text

OLD, NEW = "a" * 40, "b" * 40


class MockHub(BaseHTTPRequestHandler):
    """Serves one repository. The server has its `commits`, its `branches`, and `failures` by file name."""

    def do_HEAD(self):
        _, owner, name, _, revision, file = map(unquote, self.path.split("/", 5))
        commit = self.server.branches.get(revision, revision)
        content = self.server.commits.get(commit, {}).get(file)
        status, code = self.server.failures.get(file) or (
            (401, "RepoNotFound")
            if (owner, name) != ("owner", "model")
            else (404, "RevisionNotFound")
            if commit not in self.server.commits
            else (404, "EntryNotFound")
            if content is None
            else (200, None)
        )
        body = content if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"', "Content-Length": len(body)}
        for key, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_onnx(folder, weights):
    folder.mkdir(parents=True)
    onnx.save(matmul_model(weights), folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHub)
    server.branches, server.failures, server.commits = {"main": NEW, "v1": OLD, "refs/pr/1": OLD}, {}, {}
    for number, commit in enumerate((OLD, NEW)):
        write_onnx(tmp_path / commit / "onnx", np.full((8, 8), number, np.float32))
        write_checkpoint(tmp_path / commit, *random_checkpoint(num_hidden_layers=number + 1), shards=2)
        server.commits[commit] = files_in(tmp_path / commit) | {"generation_config.json": b'{"eos_token_id": 7}'}
    endpoint = f"http://127.0.0.1:{server.server_port}"
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(tmp_path / "cache")}
    for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "revision, number", [("", 1), ("@v1", 0), (f"@{OLD}", 0), ("@refs/pr/1", 0), ("@refs%2Fpr%2F1", 0)]
)
def test_a_pinned_revision(hub, revision, number):
    assert read_checkpoint(f"hf:owner/model{revision}").config.layers == number + 1
    assert lowfp.compile(f"hf:owner/model{revision}/onnx/m.onnx")(np.ones((1, 8), "f")).tolist() == [[8 * number] * 8]


@pytest.mark.parametrize("file", ["generation_config.json", "chat_template.jinja", "part-1.safetensors"])
def test_a_failed_download_is_an_error(hub, file):
    hub.failures[file] = 503, None
    with pytest.raises(LowfpError, match=f"{file}.*503"):
        read_checkpoint("hf:owner/model")
    hub.failures.clear()
    assert "generation_config.json" in read_checkpoint("hf:owner/model").texts


def test_a_mirrors_bare_404_means_that_there_is_no_such_file(hub):
    hub.failures["chat_template.jinja"] = 404, None
    assert "chat_template.jinja" not in read_checkpoint("hf:owner/model").texts


@pytest.mark.filterwarnings("error")
def test_a_cached_model_needs_no_hub(hub, monkeypatch):
    read_checkpoint("hf:owner/model")
    hub.failures = dict.fromkeys([*hub.commits[NEW], "chat_template.jinja"], (503, None))
    assert read_checkpoint("hf:owner/model").config.layers == 2
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_checkpoint("hf:owner/model").config.layers == 2


@pytest.fixture
def offline_without(hub, monkeypatch, tmp_path):
    """Reads the checkpoint offline, after one file has gone from the cache."""
    texts = as_texts(tokenizer=byte_level(), tokenizer_config={}, special_tokens_map={})
    texts |= {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "{{ tools[0] }}"}
    hub.commits[NEW] |= {name: text.encode() for name, text in texts.items()}

    def read(file):
        assert answers(read_checkpoint("hf:owner/model").texts) == ("plain", "add", [7])
        next(tmp_path.glob(f"cache/*/snapshots/*/{file}")).unlink()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        return read_checkpoint("hf:owner/model").texts

    return read


def answers(texts):
    text = Text(texts)
    chats = (text.decode(text.chat([{"role": "user", "content": "hi"}], tools=tools)) for tools in (None, ["add"]))
    return *chats, GenerationConfig(texts).ids("eos_token_id")


@pytest.mark.parametrize(
    "file",
    [
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "additional_chat_templates/tool_use.jinja",
    ],
)
def test_offline_what_needs_an_uncached_file_is_an_error(offline_without, file):
    texts = offline_without(file)
    with pytest.raises(LowfpError, match=f"offline.*lacks {file}"):
        answers(texts)


@pytest.mark.long
def test_offline_with_no_template_only_a_raw_prompt_runs(offline_without):
    offline_without("chat_template.jinja")
    command = ["generate", "hf:owner/model", "hi", "--max-new-tokens", "1"]
    assert "lacks chat_template.jinja" in lowfp_(command, exit_code=1)
    assert "read 2 tokens" in lowfp_([*command, "--raw"])


@pytest.mark.parametrize(
    "name, failure, message",
    [
        ("hf:owner/model", (403, "GatedRepo"), "gated.*hf auth login"),
        ("hf:owner/model", (401, "GatedRepo"), "gated.*hf auth login"),
        ("hf:owner/private", None, "if it is private, log in"),
        ("hf:owner/model@v9", None, "no such revision"),
        ("hf:owner/model@", None, "hf:OWNER/NAME"),
    ],
)
def test_what_cannot_be_fetched_says_why(hub, name, failure, message):
    hub.failures["config.json"] = failure
    with pytest.raises(LowfpError, match=message):
        lowfp.compile_lm(name)


def as_cached(files, cache):
    """Each file links to a blob of its repository, and the large ones link on to the store that all share."""
    repository = cache / "models--owner--model"
    for name, content in files.items():
        digest = hashlib.sha256(content).hexdigest()
        links = [repository / "snapshots" / NEW / name, repository / "blobs" / digest]
        links += [cache / "blobs" / digest[:2] / digest] * name.endswith((".safetensors", ".data"))
        for path in links:
            path.parent.mkdir(parents=True, exist_ok=True)
        links[-1].write_bytes(content)
        for link, target in itertools.pairwise(links):
            link.symlink_to(os.path.relpath(target, link.parent))
    return repository / "snapshots" / NEW


def test_offline_a_whole_download_needs_nothing_more(hub, monkeypatch, tmp_path):
    """`hf download` keeps a list of the files, and no record of each that is absent."""
    files = {name: content for name, content in hub.commits[NEW].items() if name != "generation_config.json"}
    repository = as_cached(files, tmp_path / "cache").parents[1]
    (repository / "trees").mkdir()
    listed = {name: {"size": len(content), "blob_id": "0" * 40} for name, content in files.items()}
    (repository / f"trees/{NEW}.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert list(read_checkpoint(f"hf:owner/model@{NEW}").texts) == ["config.json"]


def test_the_cache_with_shared_blobs(hub, tmp_path):
    snapshot = as_cached(hub.commits[NEW], tmp_path / "cache")
    for source in (snapshot, "hf:owner/model"):
        assert read_checkpoint(source).config.layers == 2
        assert lowfp.compile(f"{source}/onnx/m.onnx")(normal(1, 8) * 0 + 1).tolist() == [[8] * 8]
    for name in ("part-1.safetensors", "onnx/m.data"):
        (snapshot / name).unlink()
        (snapshot / name).symlink_to(tmp_path / NEW / name)
    for source in (snapshot, "hf:owner/model"):
        with pytest.raises(LowfpError, match="outside the model's folder"):
            read_checkpoint(source)
        with pytest.raises(LowfpError, match="outside the model's folder"):
            lowfp.compile(f"{source}/onnx/m.onnx")
