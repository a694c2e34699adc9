"""A scripted model on loopback that speaks OpenAI's chat completions and keeps every request.

It also has enough of OpenAI's responses and of Anthropic's messages.

    with ModelServer(in_turn(calls(look_up={"order": 7}), "It has shipped.")) as server:
        agent = Agent(server.model())           # in another process: env=server.environment, model=server.name
        ...
        assert len(server.requests) == 2

A script takes a request's body and returns text, `calls(...)`, or an HTTP status to fail with.
"""

import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INPUT_TOKENS, OUTPUT_TOKENS = 100, 10  # Of every response.
PRICED = "gpt-4o"


def calls(*pairs, **tools):
    """A response that calls tools, given as `name=arguments` or as `(name, arguments)`."""
    return [*pairs, *tools.items()]


def in_turn(*replies):
    """Goes by the conversation and not by the count of requests, so a repeated request gets the same reply."""
    return lambda request: replies[sum(message["role"] == "assistant" for message in request["messages"])]


def echo(request):
    return f"You said: {request['messages'][-1]['content']}"


def one_by_one(*replies):
    """Gives each request the next reply, whatever it asks."""
    remaining = iter(replies)
    return lambda request: next(remaining)


def model_at(url, name=PRICED):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(name, provider=OpenAIProvider(base_url=url, api_key="none"))


class ModelServer(ThreadingHTTPServer):
    name = f"openai-chat:{PRICED}"
    request_queue_size = 128

    def __init__(self, script=lambda request: "Hello."):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.requests = []
        self.call_id = lambda: f"call_{uuid.uuid4().hex[:24]}"
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.environment = {"OPENAI_BASE_URL": self.url, "OPENAI_API_KEY": "none", "PYDANTIC_AI_NO_BANNER": "1"}

    def model(self, name=PRICED):
        return model_at(self.url, name)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        reply = self.server.script(request)
        try:
            if isinstance(reply, int):
                self._send(reply, "application/json", json.dumps({"error": {"message": "The script says so."}}))
            elif self.path.endswith("/messages"):
                self._send(200, "application/json", json.dumps(_anthropic_message(request, reply)))
            elif self.path.endswith("/responses"):
                whole = _response(self.server, request, reply)
                if request.get("stream"):
                    self._send(200, "text/event-stream", "".join(f"data: {json.dumps(e)}\n\n" for e in _events(whole)))
                else:
                    self._send(200, "application/json", json.dumps(whole))
            elif request.get("stream"):
                events = [*map(json.dumps, _chunks(self.server, request, reply)), "[DONE]"]
                self._send(200, "text/event-stream", "".join(f"data: {event}\n\n" for event in events))
            else:
                self._send(200, "application/json", json.dumps(_completion(self.server, request, reply)))
        except ConnectionError:
            pass  # The client was killed, or gave up.

    def _send(self, status, content_type, body):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def _completion(server, request, reply):
    if isinstance(reply, str):
        message, reason = {"content": reply}, "stop"
    else:
        made = [_call(index, server.call_id(), *call) for index, call in enumerate(reply)]
        message, reason = {"tool_calls": made}, "tool_calls"
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": 1_750_000_000,
        "model": request["model"],
        "choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }


def _call(index, call_id, name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"index": index, "id": call_id, "type": "function", "function": function}


def _chunks(server, request, reply):
    whole = _completion(server, request, reply)
    [choice], usage = whole.pop("choices"), whole.pop("usage")
    whole["object"] = "chat.completion.chunk"
    words = isinstance(reply, str) and [{"content": word} for word in re.findall(r"\s*\S+\s*", reply)]
    for delta in words or [choice["message"]]:
        yield whole | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield whole | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if request.get("stream_options", {}).get("include_usage"):
        yield whole | {"choices": [], "usage": usage}


def _anthropic_message(request, reply):
    usage = {"input_tokens": 40, "cache_read_input_tokens": INPUT_TOKENS - 40, "output_tokens": OUTPUT_TOKENS}
    about = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": request["model"]}
    return about | {"content": [{"type": "text", "text": reply}], "stop_reason": "end_turn", "usage": usage}


def _response(server, request, reply):
    """The ids of its items follow from the request, so that two runs can be compared."""
    place = len(request["input"])
    output = [{"type": "reasoning", "id": f"rs_{place}", "summary": [], "encrypted_content": "opaque"}]
    if isinstance(reply, str):
        content = [{"type": "output_text", "text": reply, "annotations": []}]
        output += [
            {"type": "message", "id": f"msg_{place}", "role": "assistant", "status": "completed", "content": content}
        ]
    for index, (name, arguments) in enumerate([] if isinstance(reply, str) else reply):
        ids = {"id": f"fc_{place}_{index}", "call_id": f"call_{place}_{index}"}
        output += [{"type": "function_call", "name": name, "arguments": json.dumps(arguments), **ids}]
    usage = {
        "input_tokens": INPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": OUTPUT_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    about = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": 1_750_000_000, "status": "completed"}
    settings = {"model": request["model"], "tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    return about | settings | {"output": output, "usage": usage}


def _events(whole):
    for item in whole["output"]:
        for part in item.get("content", ()):
            yield {"type": "response.output_text.delta", "delta": part["text"], "item_id": item["id"]}
    yield {"type": "response.completed", "response": whole}
