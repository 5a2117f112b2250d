"""Sends OpenAI's requests to a server as plain JSON."""

import json
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen


class Client:
    def __init__(self, url: str) -> None:
        self.url = url

    def post(self, path: str, **body: Any) -> Any:
        """The response, the list of its chunks, or the error."""
        request = Request(f"{self.url}/v1/{path}", json.dumps(body).encode(), {"Content-Type": "application/json"})
        try:
            with urlopen(request) as response:
                text = response.read().decode()
        except HTTPError as error:
            with error:
                return json.load(error)
        if not body.get("stream"):
            return json.loads(text)
        return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]

    def chat(self, messages: object, **body: Any) -> Any:
        return self.post("chat/completions", messages=messages, **body)

    def complete(self, prompt: object, **body: Any) -> Any:
        return self.post("completions", prompt=prompt, **body)


def refusal(response: Any) -> str:
    return f"{response['error']['code']}: {response['error']['message']}"
