"""A real service with 1,024 file descriptors and a silent store, under 2,000 event streams and 100 exports."""

import resource
import socket
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

from tests.service.running import RunningService
from tests.stores import Minio
from tests.support import DRILL, document

STREAMS, EXPORTS, USERS = 2000, 100, 10
LONGER = (*DRILL, "train.max_steps=100")


def status_of(connection):
    """Give a reply's status, and whether it says when to come back. None if there is no reply yet."""
    with suppress(BlockingIOError):
        head = connection.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        return int(head.split()[1]), b"retry-after" in head.lower()


@contextmanager
def stressed_service(home, text, waiting=1):
    """Give the service, a job that trains and some that wait. `flood()` opens the connections and silences MinIO."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    with Minio() as minio:
        env = minio.env | {"TIERCEL_STORE": (store := minio.new_bucket())}
        with RunningService(home, text, prefix=["sh", "-c", 'ulimit -n 1024 && "$@"; :', "-"], env=env) as service:
            tokens = [service.client.create_token(f"user-{number}", "viewer")["token"] for number in range(USERS)]
            training = service.client.submit(document(text, *LONGER, "workers.cpus=1"))
            service.wait_until(training, lambda job: job["step"] > 6)
            queued = [service.client.submit(document(text, "workers.cpus=2")) for _ in range(waiting)]

            address = "127.0.0.1", service.http.base_url.port

            @contextmanager
            def flood():
                with minio.frozen(), ExitStack() as stack:
                    connections = {"events": [], "export": []}
                    for number, route in enumerate(["export"] * EXPORTS + ["events"] * STREAMS):
                        connection = stack.enter_context(socket.create_connection(address))
                        headers = f"Host: tiercel\r\nAuthorization: Bearer {tokens[number % USERS]}\r\n"
                        connection.sendall(f"GET /jobs/{training['id']}/{route} HTTP/1.1\r\n{headers}\r\n".encode())
                        connections[route].append(connection)
                    yield lambda route: Counter(map(status_of, connections[route]))

            yield SimpleNamespace(service=service, env=env, store=store, training=training, queued=queued, flood=flood)
