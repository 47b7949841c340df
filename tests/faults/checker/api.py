"""Every pod's changes, in order, through restarts of the API server."""

import json
import socket
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException

_PODS = "/api/v1/pods"


def follow_pods(api_socket, on_list, on_change, stop):
    """`on_change(pod, gone)`. After any break in the watch, `on_list` gets all pods again."""
    while not stop.wait(0.3):
        with suppress(OSError, HTTPException, json.JSONDecodeError):
            with _get(api_socket, _PODS) as response:
                listing = json.load(response)
            on_list(listing["items"])
            query = f"watch=true&resourceVersion={listing['metadata']['resourceVersion']}"
            with _get(api_socket, f"{_PODS}?{query}") as response:
                for event in map(json.loads, response):
                    if event["type"] == "ERROR" or stop.is_set():
                        break
                    on_change(event["object"], event["type"] == "DELETED")


@contextmanager
def _get(api_socket, path):
    with closing(HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(30)
        connection.sock.connect(str(api_socket))
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise HTTPException(response.status)
        yield response
