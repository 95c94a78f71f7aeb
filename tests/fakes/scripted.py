"""A server in this process, whose every reply a test's own function makes."""

import http.server
import json
import threading


def chat(text="An answer.", *, finish="stop", model="m", read=None, written=None, **message):
    choice = {"index": 0, "message": {"content": text, **message}, "finish_reason": finish}
    usage = {"prompt_tokens": read, "completion_tokens": written}
    return {"model": model, "choices": [choice], "usage": usage}


class ScriptedServer(http.server.ThreadingHTTPServer):
    """``reply(prompt, number)`` returns JSON, or a status and a message. Numbers count from 1."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, reply=None, model="m"):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply = reply or (lambda prompt, _: chat(f"About {prompt[:80]}", model=self.model))
        self.model = model
        self.prompts = []
        self.bodies = []
        self.keys = set()
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        self._send(200 if self.path == "/v1/models" else 404, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "messages" not in body:
            return self._send(404, {})
        prompt = body["messages"][-1]["content"]
        with self.server.lock:
            self.server.prompts.append(prompt)
            self.server.bodies.append(body)
            number = len(self.server.prompts)
        match self.server.reply(prompt, number):
            case status, message:
                return self._send(status, {"error": {"message": message}})
            case whole:
                return self._send(200, whole)

    def _send(self, status, document):
        data = json.dumps(document).replace("/", "\\/").encode()  # As PHP writes it.
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
