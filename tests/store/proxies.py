"""What may stand between a client and one of the servers on loopback."""

import contextlib
import http.client
import http.server
import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit

DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


@contextlib.contextmanager
def serving(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextlib.contextmanager
def s3_policy(endpoint, rights):
    """Gives an endpoint that allows only these actions, and refuses the others as AWS documents it.

    A missing key is a 404 only with `ListBucket`, and otherwise a 403. The server still checks signatures.
    """

    class Policy(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def forward(self, body):
            with contextlib.closing(http.client.HTTPConnection(urlsplit(endpoint).netloc)) as server:
                server.request(self.command, self.path, body, dict(self.headers))
                answer = server.getresponse()
                return answer.status, answer.read()

        def reply(self, status, body):
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def do_GET(self):
            status, body = self.forward(None)
            needed = "GetObject" if status == 200 else "ListBucket" if b">NoSuchKey<" in body else None
            self.reply(*((403, DENIED) if needed and needed not in rights else (status, body)))

        def do_PUT(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(*(self.forward(body) if "PutObject" in rights else (403, DENIED)))

    with serving(Policy) as port:
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def balancer(url):
    """Gives the URL through it, and a function that makes it forget its connections, as if they were idle.

    Their clients are told nothing until they next send.
    """
    server_port, upstreams = urlsplit(url).port, []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", server_port)) as upstream:
                upstreams.append(upstream)
                other = {self.request: upstream, upstream: self.request}
                with contextlib.suppress(OSError):
                    while data := (sender := select.select(list(other), [], [])[0][0]).recv(65536):
                        other[sender].sendall(data)
                    self.request.recv(1)

    def forget():
        for upstream in upstreams[:]:
            with contextlib.suppress(OSError):
                upstream.shutdown(socket.SHUT_RDWR)

    with serving(Relay) as port:
        yield url.replace(f":{server_port}/", f":{port}/"), forget
