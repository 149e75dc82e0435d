"""Watches and creates ConfigMaps with the official Python client and its default retries.

The suite in tests/go runs this through its faults, and reads the lines that it prints.
"""

import itertools
import sys
import threading
import time

from kubernetes import client, config, watch

kubeconfig, cluster_id, watched, own = sys.argv[1:]
api = client.CoreV1Api(config.new_client_from_config(kubeconfig, context=cluster_id))


def say(line):
    # One write for each line, since two threads share the output.
    sys.stdout.write(" ".join(line.split()) + "\n")
    sys.stdout.flush()


def watch_for_ever():
    while True:
        say("list")
        try:
            # With no resource version, as most programs call it. It resumes by itself after a clean end.
            for event in watch.Watch().stream(api.list_namespaced_config_map, watched):
                metadata = event["object"].metadata
                verb = "delete" if event["type"] == "DELETED" else "put"
                say(f"{verb} {metadata.name} {metadata.resource_version}")
        except Exception as error:  # noqa: BLE001
            say(f"failed {error}")
            time.sleep(0.2)


def create_for_ever():
    for number in itertools.count(1):
        body = {"metadata": {"generateName": "made-"}, "data": {"number": str(number)}}
        try:
            api.create_namespaced_config_map(own, body)
            say(f"created {number}")
        except Exception as error:  # noqa: BLE001
            say(f"failed {error}")
        time.sleep(0.2)


threading.Thread(target=watch_for_ever, daemon=True).start()
create_for_ever()
