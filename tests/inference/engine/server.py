"""A tensor-parallel completion server. Rank 0 speaks HTTP, and every rank computes."""

import json
import socket
import sys
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch.distributed as dist

from inference.engine.decoding import generate, greedy
from inference.engine.loading import load_llm
from inference.engine.ranks import launch, port, process_group, wait_until

HOST = "127.0.0.1"


@contextmanager
def serve(model_path, tp_size):
    """Starts a server, and yields a function that posts a request to it."""
    http_port = port(1)
    with launch(__name__, tp_size, model_path, http_port) as ranks:
        wait_until(partial(listening, http_port), ranks)
        yield partial(post, http_port)


def listening(http_port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, http_port)) == 0


def post(http_port, **request):
    with closing(HTTPConnection(HOST, http_port, timeout=120)) as connection:
        connection.request("POST", "/", json.dumps(request))
        return json.load(connection.getresponse())


def complete(llm, request=None):
    """Answers rank 0's request. The other ranks wait here for it."""
    box = [request]
    dist.broadcast_object_list(box, src=0)
    logprobs = []

    def pick(logits):
        logprobs.append(logits.log_softmax(-1).max().item())
        return greedy(logits)

    [tokens] = generate(llm, [box[0]["prompt"]], box[0]["max_tokens"], pick)
    held = (w.to_local() if hasattr(w, "to_local") else w for w in llm.parameters())
    return {"tokens": tokens, "logprobs": logprobs, "rank_weights": sum(w.numel() for w in held)}


def main(model_path, http_port):
    llm = load_llm(model_path, tp_size=dist.get_world_size())

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            body = json.dumps(complete(llm, request))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body.encode())

    if dist.get_rank() == 0:
        HTTPServer((HOST, http_port), Handler).serve_forever()
    while True:
        complete(llm)


if __name__ == "__main__":
    with process_group():
        main(sys.argv[1], int(sys.argv[2]))
