"""An HTTP server on loopback, whose every answer a test decides."""

import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """`routes` maps a path to bytes, or to a function of the request's handler."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.routes, self.hits = {}, Counter()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up on purpose."""

    def serve_folder(self, folder, pattern):
        for path in folder.glob(pattern):
            self.routes[f"/{path.relative_to(folder)}"] = path.read_bytes()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.hits[path] += self.command == "GET"
        route = self.server.routes.get(path)
        if callable(route):
            route(self)
        elif route is None:
            self.reply(404)
        elif span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            first, last = int(span[1]), min(int(span[2]), len(route) - 1)
            headers = {"Content-Range": f"bytes {first}-{last}/{len(route)}"}
            self.reply(206, route[first : last + 1], headers)
        else:
            self.reply(200, route)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
