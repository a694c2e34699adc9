"""A model provider on loopback that enforces its own limits, over any 60 s. It streams as OpenAI does."""

import collections
import json
import math
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Provider(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, requests_per_minute, tokens_per_minute):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.limits = requests_per_minute, tokens_per_minute
        self.served = []  # The time and the tokens of each request.
        self.refused = 0
        self._window, self._lock = collections.deque(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A worker that is killed leaves its connections broken."""

    def admit(self, tokens):
        """None, or in how many seconds to try again."""
        with self._lock:
            now, window = time.monotonic(), self._window
            while window and window[0][0] <= now - 60:
                window.popleft()
            if len(window) >= self.limits[0] or sum(used for _, used in window) + tokens > self.limits[1]:
                self.refused += 1
                return math.ceil(window[0][0] + 60 - now)
            window.append((now, tokens))
            self.served.append((now, tokens))
        return None

    def use(self):
        """The share of the tighter limit that was used."""
        minutes = (self.served[-1][0] - self.served[0][0]) / 60
        used = len(self.served), sum(tokens for _, tokens in self.served)
        return max(amount / (limit * minutes) for amount, limit in zip(used, self.limits, strict=True))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        read = sum(len(message["content"]) for message in request["messages"]) // 4
        written = random.randint(request["max_completion_tokens"] // 2, request["max_completion_tokens"])
        if (retry_after := self.server.admit(read + written)) is not None:
            self._reply(429, "Rate limit reached.", {"retry-after": retry_after})
            return
        time.sleep(random.uniform(0.1, 0.4))
        choice = {"index": 0, "finish_reason": "stop", "delta": {"role": "assistant", "content": "A summary."}}
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        about = {"id": "reply", "object": "chat.completion.chunk", "created": 1, "model": request["model"]}
        chunk = json.dumps({**about, "choices": [choice], "usage": usage})
        self._reply(200, f"data: {chunk}\n\ndata: [DONE]\n\n", {"content-type": "text/event-stream"})

    def _reply(self, status, text, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
