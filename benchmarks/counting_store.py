"""A read-only S3 server on loopback that counts what it sends. Each folder in its root is a bucket of files.

It sends straight from the page cache, so it takes little memory or processor time. It checks no signature.
"""

import os
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

KEY = "dummy"


class CountingStore(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.latency = 0.0  # seconds before each answer
        self.requests = 0
        self.bytes_sent = 0  # of objects, without headers and listings
        self._lock = threading.Lock()

    def count(self, requests=0, bytes_sent=0):
        with self._lock:
            self.requests += requests
            self.bytes_sent += bytes_sent

    def files_in(self, bucket):
        """Return the bucket's files by name."""
        folders = (folder for folder in self.root.iterdir() if folder.name == bucket and folder.is_dir())
        return {file.name: file for folder in folders for file in sorted(folder.iterdir())}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.count(requests=1)
        time.sleep(self.server.latency)
        address = urlsplit(self.path)
        bucket, _, key = unquote(address.path).removeprefix("/").partition("/")
        files = self.server.files_in(bucket)
        if key in files:
            self._send_object(files[key])
        elif files and not key:
            self._send_listing(files, parse_qs(address.query).get("prefix", [""])[0])
        else:
            self._send_head(404, 0)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass

    def _send_object(self, path):
        status = path.stat()
        headers = {"ETag": etag_of(path), "Last-Modified": formatdate(status.st_mtime, usegmt=True)}
        start = 0
        stop = status.st_size
        if wanted := self.headers["Range"]:
            first, last = wanted.removeprefix("bytes=").split("-")
            start = int(first)
            stop = min(int(last or stop) + 1, stop)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
        self._send_head(206 if wanted else 200, stop - start, headers)
        if self.command == "GET":
            with open(path, "rb") as file:
                self.server.count(bytes_sent=self.connection.sendfile(file, start, stop - start))

    def _send_listing(self, files, prefix):
        entries = [
            f"<Contents><Key>{escape(name)}</Key><Size>{file.stat().st_size}</Size>"
            f"<ETag>{etag_of(file)}</ETag></Contents>"
            for name, file in files.items()
            if name.startswith(prefix)
        ]
        body = f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{''.join(entries)}</ListBucketResult>"
        self._send_head(200, len(body.encode()))
        if self.command == "GET":
            self.wfile.write(body.encode())

    def _send_head(self, status, size, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": size, **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()


def etag_of(path):
    return f'"{path.stat().st_mtime_ns:x}"'


@contextmanager
def serving(root):
    """Yield a running server. This process's children will send it every S3 request, with dummy keys."""
    with CountingStore(root) as server:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
            del os.environ[name]
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}",
            AWS_ACCESS_KEY_ID=KEY,
            AWS_SECRET_ACCESS_KEY=KEY,
            AWS_DEFAULT_REGION="us-east-1",
            AWS_CONFIG_FILE=os.devnull,
            AWS_SHARED_CREDENTIALS_FILE=os.devnull,
            AWS_EC2_METADATA_DISABLED="true",
            no_proxy="127.0.0.1",
        )
        threading.Thread(target=server.serve_forever).start()
        try:
            yield server
        finally:
            server.shutdown()
