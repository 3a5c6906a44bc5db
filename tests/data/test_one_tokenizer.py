"""A run has one tokenizer, and knows all about it."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import document, run_job, spec_file, tiercel, tiercel_here
from tiercel.errors import InputError, SpecError
from tiercel.plan.plan import make_plan
from tiercel.resolving.validation import validate_spec
from tiercel.runs.folder import RunFolder


@pytest.fixture(scope="module")
def foreign(tmp_path_factory, tokenizer):
    """The same tokens, two of which have changed places."""
    definition = json.loads(tokenizer.read_text())
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (path := tmp_path_factory.mktemp("foreign") / "tokenizer.json").write_text(json.dumps(definition))
    return path


def test_text_beside_a_pair_needs_the_tokenizer_that_wrote_it(tmp_path, text, tokenizer):
    tiercel_here("data", "prepare", text, "--tokenizer", tokenizer, "--output", tmp_path / "pair")
    (tmp_path / "more.txt").write_text("other words " * 99)
    keys = (f"data.sources=[{tmp_path}/pair, {tmp_path}/more.txt]", "model.vocab_size=300")
    with pytest.raises(
        SpecError, match=r"data.tokenizer: .*pair is tokenized already, .*more.txt would be read as bytes"
    ):
        validate_spec(document(text, *keys))
    with pytest.raises(SpecError, match=r"pair has the id 29\d, and the tokenizer of the other sources \(bytes\)"):
        run_job(tmp_path / "run", text, *keys, "data.tokenizer=bytes")
    assert run_job(tmp_path / "run", text, *keys, f"data.tokenizer={tokenizer}", stop_at=1)


@pytest.mark.slow
def test_a_model_takes_no_other_tokenizer_of_the_same_size(tmp_path, text, tokenizer, foreign):
    run_job(tmp_path / "run", text, f"data.tokenizer={tokenizer}", stop_at=1)
    tiercel_here("export", tmp_path / "run", base := tmp_path / "base", "--no-check")
    keys, message = (
        (f"model={{init_from: {base}}}", f"data.tokenizer={foreign}"),
        "is 'a' in the model's own, and 'b' in",
    )
    with pytest.raises(SpecError, match=f"is not the tokenizer of model.init_from: id \\d+ {message}"):
        run_job(tmp_path / "tuned", text, *keys)
    with pytest.raises(SpecError, match=message):
        make_plan(validate_spec(document(text, *keys)), None)
    with pytest.raises(InputError, match=message):
        tiercel_here("generate", base, "--tokenizer", foreign)
    assert run_job(tmp_path / "tuned", text, keys[0], f"data.tokenizer={tokenizer}", stop_at=1)


@pytest.mark.parametrize(
    ("name", "message"), [("tokenizer.model", "is a SentencePiece"), ("t.json", "if it is not text")]
)
def test_a_binary_tokenizer_file_is_explained(tmp_path, text, name, message):
    (tmp_path / name).write_bytes(b"\n\x0e\n\x05<unk>\x15\0\0\x20\xc0")
    with pytest.raises(SpecError, match=message):
        run_job(tmp_path / "run", text, f"data.tokenizer={tmp_path / name}")


def test_a_presets_vocabulary_is_the_tokenizers(tmp_path, text, tokenizer):
    def parameters(source, *keys):
        return make_plan(validate_spec(document(source, "model={preset: griffin-100m}", *keys)), None).parameters

    tiercel_here("data", "prepare", text, "--output", tmp_path / "pair")
    of_bytes = parameters(text)
    assert 89e6 < of_bytes < 91e6
    assert parameters(text, f"data.tokenizer={tokenizer}") == of_bytes + (300 - 257) * 768
    assert (
        parameters(tmp_path / "pair") == parameters(text, "model.vocab_size=256000") == of_bytes + (256_000 - 257) * 768
    )


@pytest.mark.slow
def test_a_run_that_began_with_a_presets_own_vocabulary_keeps_it(tmp_path, text):
    small = "model={preset: hawk-100m, num_layers: 1, hidden_size: 16, recurrent_width: 16, num_attention_heads: 2}"
    run_job(tmp_path, text, small, "model.vocab_size=1000", stop_at=1)
    run_job(tmp_path, text, small, stop_at=2)
    assert RunFolder(tmp_path).read_manifest().spec.model.vocab_size == 1000


@pytest.mark.slow
@pytest.mark.parametrize(("status", "failures"), [(503, 3), (429, 3), (403, 99)])
def test_only_a_missing_file_on_the_hub_counts_as_missing(tmp_path, text, tokenizer, status, failures):
    """The hub's real client asks a server on loopback. The config names an end token that no guess would find."""
    files = {"tokenizer.json": tokenizer.read_bytes(), "tokenizer_config.json": b'{"eos_token": "z"}'}
    answers = iter([status] * failures)

    class ControlServer(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            code = next(answers, 200) if name == "tokenizer_config.json" else 200 if name in files else 404
            content = files[name] if code == 200 else b""
            self.send_response(code)
            headers = {
                "X-Repo-Commit": "a" * 40,
                "ETag": f'"{hashlib.sha1(content).hexdigest()}"',
                "Content-Length": len(content),
            }
            for header in (headers | ({"X-Error-Code": "EntryNotFound"} if code == 404 else {})).items():
                self.send_header(*header)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ControlServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "hub")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
        spec = spec_file(tmp_path, text, "data.tokenizer=someone/tiny", "data.shuffle=false")
        shown = tiercel("data", "show", spec, "--json", env=env)
        server.shutdown()
    if failures > 9:
        assert (shown.returncode, "cannot get the tokenizer_config.json" in shown.stderr) == (2, True), shown.stderr
    else:
        assert ".\nz3 times 0" in "".join(each["text"] for each in json.loads(shown.stdout)["samples"]), shown.stderr
