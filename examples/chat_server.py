"""Serves chat completions on localhost, for the `openai` client. Requests share one running batch.

python examples/chat_server.py [MODEL] [PORT]

client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="unused")
client.chat.completions.create(model="lowfp", messages=[{"role": "user", "content": "Hello"}], stream=True)
"""

import json
import sys
import time
import uuid
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import lowfp_compiler as lowfp

OPTIONS = {"temperature", "top_p", "top_k", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty"}
OTHER_KEYS = {"model", "messages", "stream", "max_tokens", "max_completion_tokens", "logit_bias", "user"}
MOST_BYTES = 2**22


class Handler(BaseHTTPRequestHandler):
    """Each request has a thread. Whichever of them needs a token steps the whole batch."""

    def do_POST(self):
        if self.path != "/v1/chat/completions":
            return self.send_json(404, {"error": {"message": "there is only /v1/chat/completions"}})
        try:
            request = self.read_request()
            completion, prompt = self.start(request)
        except (lowfp.LowfpError, ValueError, TypeError, AttributeError) as error:
            return self.send_json(400, {"error": {"message": str(error)}})
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.get("model")}
        # A client that hangs up leaves the batch.
        with closing(completion), suppress(ConnectionError):
            if request.get("stream"):
                return self.stream(completion, head | {"object": "chat.completion.chunk"})
            message = {"role": "assistant", "content": "".join(completion.stream())}
            usage = {"prompt_tokens": len(prompt), "completion_tokens": len(completion.ids)}
            choice = {"index": 0, "message": message, "finish_reason": completion.finish_reason}
            usage["total_tokens"] = sum(usage.values())
            return self.send_json(200, head | {"object": "chat.completion", "choices": [choice], "usage": usage})

    def read_request(self):
        # Together, these keep a web page in the user's browser from using the server.
        is_local = self.headers.get("Host", "").partition(":")[0] in ("127.0.0.1", "localhost")
        if not is_local or self.headers.get_content_type() != "application/json":
            raise ValueError("send application/json to 127.0.0.1")
        if not 0 < (size := int(self.headers.get("Content-Length", 0))) <= MOST_BYTES:
            raise ValueError(f"a request has from 1 to {MOST_BYTES} bytes")
        request = {key: value for key, value in json.loads(self.rfile.read(size)).items() if value is not None}
        if unknown := request.keys() - OPTIONS - OTHER_KEYS:
            raise ValueError(f"{min(unknown)} is not supported")
        return request

    def start(self, request):
        lm, options = self.server.lm, {"temperature": 1.0} | {key: request[key] for key in OPTIONS & request.keys()}
        options["stop"] = options.get("stop") or None
        options["logit_bias"] = {int(id): bias for id, bias in request.get("logit_bias", {}).items()}
        most = request.get("max_completion_tokens", request.get("max_tokens", lm.config.context))
        prompt = lm.text.chat(request.get("messages"))
        return self.server.batch.add(prompt, most, **options), prompt

    def stream(self, completion, head):
        def send(delta, reason=None):
            chunk = head | {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

        self.send_head(200, "text/event-stream")
        send({"role": "assistant"})
        for text in completion.stream():
            send({"content": text})
        send({}, completion.finish_reason)
        self.wfile.write(b"data: [DONE]\n\n")

    def send_head(self, status, kind):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def send_json(self, status, content):
        self.send_head(status, "application/json")
        self.wfile.write(json.dumps(content).encode())


def main(model="hf:HuggingFaceTB/SmolLM2-135M-Instruct", port="8000"):
    with ThreadingHTTPServer(("127.0.0.1", int(port)), Handler) as server, suppress(KeyboardInterrupt):
        server.lm = lowfp.compile_lm(model, "+int8")
        server.batch = server.lm.batch()
        print(f"http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
