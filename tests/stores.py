"""Real object stores on loopback, and what can go wrong between them and their clients."""

import asyncio
import os
import random
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.postgres import free_port
from tests.support import require, wait_for

ACCESS_KEY, SECRET_KEY = "tiercel-test-access", "tiercel-test-secret"


def listens(port):
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1", port))


def s3_env(url, key=ACCESS_KEY, secret=SECRET_KEY):
    """With keys and a region, or the client would ask a cloud's metadata address for them."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_REGION": "us-east-1",
    }


@contextmanager
def mounted(folder, script):
    """The script mounts something on $0, where only a helper process and the path that this gives see it."""
    command = ["unshare", "--mount", "sh", "-c", f'{script} && echo mounted && read _; umount --lazy "$0"', folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        require(holder.stdout.readline(), "mounting needs root or user namespaces")
        yield Path(f"/proc/{holder.pid}/root{folder}")


def bindfs(source, target):
    return f"bindfs -o entry_timeout=30,negative_timeout=30,attr_timeout=30 {source} {target}"


@contextmanager
def cached(folder):
    require(shutil.which("bindfs") and Path("/dev/fuse").exists(), "bindfs or FUSE is missing")
    with tempfile.TemporaryDirectory() as view, mounted(view, bindfs(folder, '"$0"')) as seen_from_outside:
        yield seen_from_outside


class Server:
    def __init__(self, program):
        require(shutil.which(program), f"{program} is not installed")
        self.folder, self.port = Path(tempfile.mkdtemp(prefix=f"{program}-")), free_port()

    def start(self, *command, **env):
        self.url, quiet = f"http://127.0.0.1:{self.port}", subprocess.DEVNULL
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder), **env}
        self.process = subprocess.Popen(command, env=env, stdout=quiet, stderr=quiet)
        wait_for(lambda: listens(self.port), command[0], 60)

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.folder)


class Minio(Server):
    def __init__(self, host="127.0.0.1", data=None, **settings):
        """With no host it listens on every address of the sealed network. A `data` folder outlasts it."""
        super().__init__("minio")
        settings.update(MINIO_UPDATE="off", MINIO_BROWSER="off", MINIO_CALLHOME_ENABLE="off")
        settings.update(MINIO_ROOT_USER=ACCESS_KEY, MINIO_ROOT_PASSWORD=SECRET_KEY)
        self.start(
            "minio", "server", data or self.folder / "data", "--address", f"{host or ''}:{self.port}", **settings
        )
        self.env = s3_env(self.url)

    def new_bucket(self):
        name, signed = f"test-{secrets.token_hex(4)}", ["--aws-sigv4", "aws:amz:us-east-1:s3"]
        command = ["curl", "--silent", "--fail", "--noproxy", "*", *signed, "--user", f"{ACCESS_KEY}:{SECRET_KEY}"]
        wait_for(lambda: not subprocess.run([*command, "-X", "PUT", f"{self.url}/{name}"]).returncode, "a bucket", 60)
        return f"s3://{name}"


class Garage(Server):
    """It takes a conditional put, and ignores the condition."""

    def __init__(self):
        super().__init__("garage")
        rpc = f"127.0.0.1:{free_port()}"
        (config := self.folder / "garage.toml").write_text(
            f'metadata_dir = "{self.folder}/meta"\ndata_dir = "{self.folder}/data"\nreplication_factor = 1\n'
            f'rpc_bind_addr = "{rpc}"\nrpc_public_addr = "{rpc}"\n'
            f'rpc_secret = "{secrets.token_hex(32)}"\n'
            f'[s3_api]\ns3_region = "us-east-1"\napi_bind_addr = "127.0.0.1:{self.port}"\n'
        )
        key, secret, self.bucket = f"GK{secrets.token_hex(12)}", secrets.token_hex(32), f"s3://g{secrets.token_hex(4)}"
        self.start(*(garage := ("garage", "-c", config)), "server")

        def run(*arguments):
            return subprocess.run([*garage, *arguments], check=True, capture_output=True, text=True).stdout

        run("layout", "assign", "--zone=here", "--capacity=1G", run("node", "id", "--quiet").partition("@")[0])
        run("layout", "apply", "--version=1")
        run("key", "import", "--yes", key, secret)
        run("bucket", "create", name := self.bucket.removeprefix("s3://"))
        run("bucket", "allow", "--read", "--write", name, "--key", key)
        self.env = s3_env(self.url, key, secret)


class Azurite(Server):
    def __init__(self):
        import base64
        import email.utils
        import hmac

        import httpx

        super().__init__("azurite-blob")
        account, key = "tiercel", base64.b64encode(secret := secrets.token_bytes(32)).decode()
        options = ["--blobHost", "127.0.0.1", "--blobPort", str(self.port), "--location", self.folder]
        self.start("azurite-blob", *options, "--disableTelemetry", "--silent", AZURITE_ACCOUNTS=f"{account}:{key}")
        self.env = {"AZURE_STORAGE_ACCOUNT_NAME": account, "AZURE_STORAGE_ACCOUNT_KEY": key}
        self.env["AZURE_STORAGE_ENDPOINT"] = endpoint = f"{self.url}/{account}"

        name, headers = f"test-{secrets.token_hex(4)}", {"x-ms-date": email.utils.formatdate(usegmt=True)}
        headers["x-ms-version"] = "2023-11-03"
        lines = [
            "PUT",
            *[""] * 11,
            *map(":".join, headers.items()),
            f"/{account}/{account}/{name}",
            "restype:container",
        ]
        signature = base64.b64encode(hmac.digest(secret, "\n".join(lines).encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey {account}:{signature}"
        httpx.put(f"{endpoint}/{name}?restype=container", headers=headers, trust_env=False).raise_for_status()
        self.bucket = f"az://{name}"


def s3_error(status, code):
    body = f'<?xml version="1.0"?>\n<Error><Code>{code}</Code><Message>It failed.</Message></Error>'
    return f"HTTP/1.1 {status} Error\r\ncontent-length: {len(body)}\r\n\r\n".encode(), body.encode()


LOST_REPLY = b"", b""
UNAVAILABLE = s3_error(503, "ServiceUnavailable")
CONFLICT = s3_error(409, "ConditionalRequestConflict")
# From S3's list of error responses.
DOCUMENTED = [s3_error(400, "RequestTimeout"), CONFLICT, LOST_REPLY, s3_error(500, "InternalError"), UNAVAILABLE]


class BadLink:
    """An HTTP relay that delays each request, and answers a share of them with one of the `errors`: half of those
    after the store has carried them out. While `bits_per_s` is set, all its connections share that rate."""

    def __init__(self, server, delay_s=0.0, failing=0.0, errors=(UNAVAILABLE,)):
        self._target, self._chance, self._errors = server.port, random.Random(0), errors
        self.delay_s, self.failing, self.requests, self.refusals = delay_s, failing, 0, Counter()
        self.bits_per_s, self.slowed_bytes, self._wire = None, 0, asyncio.Lock()
        self._loop = asyncio.new_event_loop()
        self._listener = self._loop.run_until_complete(asyncio.start_server(self._relay, "127.0.0.1", 0))
        self.env = s3_env(f"http://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}")
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _carry(self, message):
        """Take turns with the other connections, 64 KiB at a time."""
        for start in range(0, len(message), 2**16):
            if rate := self.bits_per_s:
                async with self._wire:
                    self.slowed_bytes += (size := min(2**16, len(message) - start))
                    await asyncio.sleep(8 * size / rate)

    @staticmethod
    async def _message(reader, has_body=True):
        head = await reader.readuntil(b"\r\n\r\n")
        fields = dict(line.lower().partition(b": ")[::2] for line in head.split(b"\r\n")[1:])
        if has_body and b"transfer-encoding" in fields:
            while size := int(line := await reader.readline(), 16):
                head += line + await reader.readexactly(size + 2)
            return head + line + await reader.readline()
        return head + await reader.readexactly(int(fields.get(b"content-length", 0)) * has_body)

    async def _relay(self, client, to_client):
        store, to_store = await asyncio.open_connection("127.0.0.1", self._target)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while request := await self._message(client):
                self.requests += 1
                # Both are drawn now, so that the nth request's fate does not depend on how long the others take.
                luck, drawn = self._chance.random(), self._chance.choice(self._errors)
                await asyncio.sleep(self.delay_s)
                await self._carry(request)
                is_head = request.startswith(b"HEAD")
                if luck >= self.failing / 2:
                    if store.at_eof():  # MinIO has closed it while the request was on its way
                        store, to_store = await asyncio.open_connection("127.0.0.1", self._target)
                    to_store.write(request)
                    answer = await self._message(store, not is_head)
                if luck < self.failing:
                    # A reply to HEAD has no body, and so no code. S3's RequestTimeout is about a request's body.
                    head, body = error = UNAVAILABLE if is_head else drawn
                    self.refusals[error] += 1
                    if error == LOST_REPLY:
                        break
                    answer = head if is_head else head + body
                await self._carry(answer)
                to_client.write(answer)
        to_client.close()
        to_store.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._listener.close)
