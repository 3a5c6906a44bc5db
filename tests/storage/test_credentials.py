"""Temporary credentials, through boto3's and google-auth's own chains."""

import base64
import json
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import httpx
import pytest
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from cryptography.hazmat.primitives.hashes import SHA256

from tests.stores import Minio, s3_env
from tests.support import DRILL, assert_undisturbed, column, copy_run, curve, events, reached, run_job, wait_for
from tests.tampering import in_workers
from tiercel.errors import InputError
from tiercel.runs.folder import RunFolder
from tiercel.storage import locate

pytestmark = pytest.mark.slow

KEYS_LAST_S = 8


@contextmanager
def serving(answer):
    """Give the URL of a server that sends `answer(request)` as JSON."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.dumps(answer(self)).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("ETag", '"1"')
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def encoded(content):
    return base64.urlsafe_b64encode(content).rstrip(b"=").decode()


class Identity:
    """An OpenID provider. MinIO's STS trades its tokens for keys that expire with them, and so in seconds."""

    def __init__(self):
        self._key, self.issued, self.minio = rsa.generate_private_key(65537, 2048), [], None

    def answer(self, request):
        if request.path == "/jwks":
            modulus = encoded(self._key.public_key().public_numbers().n.to_bytes(256))
            return {"keys": [{"kty": "RSA", "alg": "RS256", "kid": "1", "e": "AQAB", "n": modulus}]}
        if request.path == "/keys":
            return self._new_keys()
        return {"jwks_uri": f"http://{request.headers['Host']}/jwks"}

    def is_trusted(self):
        """MinIO listens before its STS is ready."""
        with suppress(httpx.HTTPStatusError):
            return self._new_keys()

    def _new_keys(self):
        """Give them as a profile's `credential_process` prints them."""
        claims = {"sub": "job", "aud": "tiercel", "policy": "readwrite", "exp": int(time.time()) + KEYS_LAST_S}
        signed = ".".join(encoded(json.dumps(part).encode()) for part in ({"alg": "RS256", "kid": "1"}, claims))
        token = f"{signed}.{encoded(self._key.sign(signed.encode(), padding.PKCS1v15(), SHA256()))}"
        form = {"Action": "AssumeRoleWithWebIdentity", "Version": "2011-06-15", "WebIdentityToken": token}
        reply = httpx.post(self.minio.url, data=form, trust_env=False).raise_for_status()
        fields = ElementTree.fromstring(reply.text).find(".//{*}Credentials")
        self.issued.append(keys := {field.tag.rpartition("}")[2]: field.text for field in fields})
        return {"Version": 1, **keys}


@pytest.fixture
def aws_config(minio, use_env, tmp_path):
    """The file of profiles, in an environment with no keys. The fixture `minio` requires the sealed network."""
    files = {"AWS_CONFIG_FILE": str(tmp_path / "config"), "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none")}
    use_env({**files, "AWS_EC2_METADATA_DISABLED": "true"})
    return tmp_path / "config"


@pytest.fixture
def identity(aws_config, use_env):
    identity = Identity()
    with serving(identity.answer) as url:
        openid = {"MINIO_IDENTITY_OPENID_CONFIG_URL": url, "MINIO_IDENTITY_OPENID_CLIENT_ID": "tiercel"}
        with Minio(**openid) as identity.minio:
            wait_for(identity.is_trusted, "MinIO's STS", 60)
            aws_config.write_text(
                f"[profile team]\nregion = us-east-1\nendpoint_url = {identity.minio.url}\n"
                f"credential_process = curl --silent --fail --noproxy * {url}/keys\n"
            )
            use_env({"AWS_PROFILE": "team"})
            yield identity


def lapsed(keys):
    return datetime.fromisoformat(keys["Expiration"]) < datetime.now(UTC)


@pytest.mark.thorough
def test_a_job_ends_bit_for_bit_while_its_keys_expire_twice(identity, text, gate, tmp_path, use_env):
    run_job(tmp_path / "undisturbed", text, *DRILL, longer := "train.max_steps=300")
    copy_run(text, (bucket := locate(identity.minio.new_bucket())) / "text")
    use_env({"TIERCEL_STORE": str(bucket)})
    gate.slow_down()
    with in_workers(gate.install), ThreadPoolExecutor(1) as driver:
        run = driver.submit(run_job, bucket / "run", bucket / "text", *DRILL, longer, "train.max_restarts=0")
        reached(bucket / "run", 1)
        for _ in range(2):
            wait_for(lambda keys=identity.issued[-1]: lapsed(keys), "the keys to expire")
            assert len(curve(bucket / "run")) < 300
        gate.open()
        run.result()
    assert_undisturbed(bucket / "run", tmp_path / "undisturbed")
    assert column(events(bucket / "run", "end"), "outcome") == ["succeeded"]

    first, unused = identity.issued[0], identity.minio.new_bucket()
    use_env(s3_env(identity.minio.url, first["AccessKeyId"], first["SecretAccessKey"]))
    use_env({"AWS_SESSION_TOKEN": first["SessionToken"]})
    with pytest.raises(OSError, match=r"InvalidAccessKeyId|ExpiredToken|InvalidTokenId"):
        locate(unused).files()


def test_a_profile_gives_its_keys_and_its_endpoint(identity):
    (file := locate(identity.minio.new_bucket()) / "file").write(b"content")
    assert file.read_bytes() == b"content"


def test_missing_credentials_are_named(aws_config, use_env, minio):
    use_env({"AWS_ENDPOINT_URL": minio.url, "AWS_REGION": "us-east-1"})
    with pytest.raises(PermissionError, match="there are no AWS credentials; set AWS_PROFILE"):
        locate(minio.new_bucket()).files()
    use_env({"AWS_PROFILE": "misspelt"})
    with pytest.raises(PermissionError, match="misspelt"):
        locate(minio.new_bucket()).files()


def test_a_job_saves_before_exported_keys_expire(bucket, text, use_env):
    longer = "train={max_steps: 100000, checkpoint_every: 100000, val_every: 0}"
    with ThreadPoolExecutor(1) as driver:
        run = driver.submit(run_job, bucket / "run", text, longer)
        reached(bucket / "run", 2)
        use_env({"AWS_CREDENTIAL_EXPIRATION": (datetime.now(UTC) + timedelta(minutes=4)).isoformat()})
        steps = len(run.result())
    assert RunFolder(bucket / "run").checkpoint_steps()[-1] == steps
    assert "set AWS_PROFILE" in events(bucket / "run", "end")[-1]["reason"]
    with pytest.raises(InputError, match="the keys in AWS_ACCESS_KEY_ID expire at"):
        run_job(bucket / "run", text, longer)
    use_env({"AWS_CREDENTIAL_EXPIRATION": "tomorrow"})
    with pytest.raises(InputError, match="AWS_CREDENTIAL_EXPIRATION is 'tomorrow'; write a time"):
        run_job(bucket / "run", text, longer)


def test_googles_workload_identity_federation_is_read_and_renewed(minio, use_env, tmp_path):
    tokens = []

    def answer(request):
        if request.path != "/token":
            return request.headers["Authorization"]
        tokens.append(f"token-{len(tokens)}")
        return {"access_token": tokens[-1], "expires_in": 60}  # which is soon enough to be renewed at once

    with serving(answer) as url:
        (tmp_path / "subject").write_text("a pod's token")
        account = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/locations/global/workforcePools/pool/providers/provider",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{url}/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }
        (file := tmp_path / "account.json").write_text(json.dumps(account))
        use_env({"GOOGLE_APPLICATION_CREDENTIALS": str(file), "GOOGLE_BASE_URL": url, "GOOGLE_CLOUD_PROJECT": "p"})
        place = locate(f"gs://test-{secrets.token_hex(4)}/key")
        assert place.read_bytes() == b'"Bearer token-0"'
        wait_for(lambda: place.read_bytes() != b'"Bearer token-0"', "a new token", 10)
