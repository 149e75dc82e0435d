"""The works of works_test.go, with the official Python client.

Replies are parsed as JSON and not into the client's models, which would take longer than any link.
"""

import base64
import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from kubernetes import client, config, stream, watch

s = SimpleNamespace(**json.loads(sys.argv[1]))
RAW = {"_preload_content": False}
STREAMING = "watch=true&sendInitialEvents=true&allowWatchBookmarks=true&resourceVersionMatch=NotOlderThan"
api, newest, *members = (
    config.new_client_from_config(path) for path in [s.core, s.newest, *s.members]
)
core = client.CoreV1Api(api)
# The client's stream functions change the ApiClient that they are given.
sessions = client.CoreV1Api(config.new_client_from_config(s.core))


def noise(size):
    return base64.b32encode(os.urandom(size * 5 // 8)).decode()


def open_url(to, url):
    headers = {
        setting["key"]: setting["value"]
        for setting in to.configuration.auth_settings().values()
    }
    reply = to.rest_client.pool_manager.request(
        "GET", url, headers=headers, preload_content=False
    )
    assert reply.status == 200, reply.data
    return reply


def list_pods(limit):
    count, token = 0, None
    while count < s.pods:
        reply = core.list_namespaced_pod(
            "default", label_selector="shard", limit=limit, _continue=token, **RAW
        )
        page = json.loads(reply.data)
        count, token = count + len(page["items"]), page["metadata"].get("continue")


def receive(to, path, count, last):
    reply = open_url(to, to.configuration.host + path)
    events = [
        json.loads(line)
        for line in itertools.islice(watch.watch.iter_resp_lines(reply), count)
    ]
    reply.close()
    assert events[-1]["type"] == last


def apply():
    body = {
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"annotations": {"text": noise(3000)}},
    }
    options = {
        "field_manager": "lab",
        "force": True,
        "_content_type": "application/apply-patch+yaml",
    }
    core.patch_namespaced_service_account("applied", "default", body, **options)


def write(text=noise(s.write_size)):  # noqa: B008
    body = {
        "apiVersion": "lab.test/v1",
        "kind": "PodCopy",
        "metadata": {"name": "large"},
        "text": text,
    }
    objects = client.CustomObjectsApi(api)
    objects.create_namespaced_custom_object(
        "lab.test", "v1", "default", "podcopies", body, dry_run="All"
    )


def logs(size, follow):
    reply = core.read_namespaced_pod_log(
        "running", "default", limit_bytes=size, follow=follow, **RAW
    )
    assert len(reply.data) == size


def execute(command, wanted):
    options = {
        "command": [command, str(s.size)],
        "stdin": command == "take",
        "stdout": True,
        "binary": True,
    }
    session = stream.stream(
        sessions.connect_get_namespaced_pod_exec, "running", "default", **options, **RAW
    )
    for at in range(0, s.size if command == "take" else 0, 32 << 10):
        session.write_stdin(bytes(min(32 << 10, s.size - at)))
    while wanted > 0:
        wanted -= len(session.read_stdout(timeout=60))
    session.sock.shutdown()


def port_forward():
    session = stream.portforward(
        sessions.connect_get_namespaced_pod_portforward,
        "running",
        "default",
        ports="80",
    )
    connection = session.socket(80)
    connection.sendall(f"{s.size}\n".encode())
    assert len(connection.makefile("rb").read(s.size)) == s.size
    connection.close()


def query_fleet():
    def count(to, url):
        lines = map(json.loads, open_url(to, url).data.splitlines())
        return sum(len(line.get("result", line).get("items", [])) for line in lines)

    with ThreadPoolExecutor() as pool:
        counts = pool.map(
            lambda member: count(member, member.configuration.host + s.queried_path),
            members,
        )
        assert (
            count(api, s.query) if s.query else sum(counts)
        ) == s.queried * s.pods // s.shards


WORKS = {
    "get": lambda: core.read_namespaced_pod("checkout-7", "default"),
    "list": lambda: list_pods(None),
    "paged-list": lambda: list_pods(s.page_size),
    "streaming-list": lambda: receive(
        newest, f"/apis/lab.test/v1/podcopies?{STREAMING}", s.pods + 1, "BOOKMARK"
    ),
    "streaming-list-1.34": lambda: receive(
        api,
        f"/api/v1/pods?labelSelector=shard+in+(s1,s2,s3,s4)&{STREAMING}",
        4 * s.pods // s.shards + 1,
        "BOOKMARK",
    ),
    "watch-events": lambda: receive(
        api,
        f"/api/v1/namespaces/default/configmaps?watch=true&resourceVersion={s.events_after}",
        s.events,
        "MODIFIED",
    ),
    "apply": apply,
    "write": write,
    "logs": lambda: logs(s.size, True),
    "bulk": lambda: logs(s.bulk_size, False),
    "cp-from": lambda: execute("send", s.size),
    "cp-to": lambda: execute("take", 1),
    "port-forward": port_forward,
    "fleet-query": query_fleet,
}

for name in sys.stdin:
    began = time.perf_counter()
    WORKS[name.strip()]()
    print(time.perf_counter() - began, flush=True)
