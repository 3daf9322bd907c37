"""`OpenAIJudge` against a local server that refuses as hosted services do. Waits are counted, not waited."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from odpo_kit import OpenAIJudge
from odpo_kit.errors import JudgeError, OdpoWarning
from odpo_kit.judging import _openai
from tests import tiny
from tests.judging.test_openai_judge import KEY, TEMPLATE, likes_good, no_account, question, says  # noqa: F401

GOOD = [("good", "bad")]


def error(status, message, code=None, **headers):
    body = {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}
    return status, body, {name.replace("_", "-"): value for name, value in headers.items()}


FLAGGED = error(
    400, "Invalid prompt: your prompt was flagged as potentially violating our usage policy.", "invalid_prompt"
)
TOO_LARGE = error(429, "Request too large for judge on tokens per min (TPM): Limit 30000, Requested 30601.")
FILTERED = (200, {"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]})
EXHAUSTED = error(400, "Could not finish the message because max_tokens or model output limit was reached.")


def cut_off(content):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": "length"}]}


def limited(**headers):
    return error(429, "Rate limit reached for judge on tokens per min (TPM).", "rate_limit_exceeded", **headers)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path})
        status, body, *headers = self.server.answer(request)
        self.send_response(status)
        for name, value in dict(*headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests = []
        running.waits = []

        def wait(stop, seconds):
            if seconds:
                running.waits.append(seconds)
            return stop.is_set()

        def judge(answer, path="/v1", **options):
            running.answer = answer
            url = f"http://127.0.0.1:{running.server_port}{path}"
            return OpenAIJudge("judge", "Best?", url, api_key=KEY, template=TEMPLATE, concurrency=1, **options)

        monkeypatch.setattr(_openai, "_wait", wait)
        running.judge = judge
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


@pytest.mark.parametrize("refusal", [FLAGGED, TOO_LARGE, FILTERED])
def test_a_question_that_is_refused_is_one_failed_verdict(server, refusal):
    judge = server.judge(lambda request: refusal if question(request) == "x|y" else likes_good(request))
    with pytest.warns(OdpoWarning, match="refused the texts"):
        assert judge.judge(["Hi"] * 2, [("x", "y"), *GOOD]) == [-1, 0]
    assert len(server.requests) == 4 and server.waits == []


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
@pytest.mark.parametrize("no_room", [EXHAUSTED, cut_off(""), cut_off("<think>The first")])
def test_an_exhausted_output_limit_is_raised_and_kept(server, field, no_room):
    judge = server.judge(lambda r: no_room if r[field] < 3000 else likes_good(r), request={field: 16}, max_retries=0)
    with pytest.warns(OdpoWarning, match="limit is now 4096"):
        assert judge.judge(["Hi"], GOOD) == [0]
    assert [request[field] for request in server.requests] == [16, 1024, 4096, 4096]


@pytest.mark.parametrize("at_the_top", [EXHAUSTED, error(400, "max_tokens is too large: 4096.")])
def test_a_limit_that_brings_no_verdict_fails_that_one_and_is_not_kept(server, at_the_top):
    def answer(request):
        if question(request) != "x|y":
            return likes_good(request)
        return EXHAUSTED if request["max_tokens"] < 4096 else at_the_top

    with pytest.warns(OdpoWarning, match="spent its output limit"):
        assert server.judge(answer).judge(["Hi"] * 2, [("x", "y"), *GOOD]) == [-1, 0]
    assert [request["max_tokens"] for request in server.requests] == [16, 1024, 4096, 16384, 16, 16, 16]


@pytest.mark.parametrize(
    ("headers", "waits"),
    [
        ({"retry_after_ms": "20000"}, [20, 20, 20]),
        ({"retry_after_ms": "45500", "retry_after": "46"}, [45.5]),
        ({"retry_after": "86400"}, [60]),
        ({"retry_after": formatdate(time.time() + 86400, usegmt=True)}, [60]),
        ({}, [0.5, 1, 2, 4, 8, 16, 28.5]),
    ],
)
def test_a_rate_limit_is_waited_out_and_uses_no_retry(server, headers, waits):
    judge = server.judge(lambda r: limited(**headers) if sum(server.waits) < 45 else likes_good(r), max_retries=0)
    assert judge.judge(["Hi"], GOOD) == [0]
    assert server.waits == waits


@pytest.mark.parametrize("headers", [{}, {"retry_after": "0"}])
def test_a_rate_limit_that_outlasts_a_minute_spends_no_prompts(server, headers):
    session = tiny.session(judge=server.judge(lambda _: limited(**headers)))
    upcoming = list(session.sample().to_frame().prompt)
    with pytest.raises(JudgeError, match=r"waited 60 seconds.*Rate limit reached"):
        session.step()
    assert session.global_step == 0 and len(server.requests) < 20
    server.answer = lambda request: says(
        "A" if max(question(request).split("|")) == question(request).split("|")[0] else "B"
    )
    session.step()
    assert list(session.completions.prompt) == upcoming


@pytest.mark.parametrize("path", ["/judge", "/judge/", "/judge/chat/completions"])
def test_a_query_follows_the_whole_path(server, path):
    assert server.judge(likes_good, f"{path}?api-version=2024-10-21&code=a%2Bb").judge(["Hi"], GOOD) == [0]
    assert server.requests[0]["path"] == "/judge/chat/completions?api-version=2024-10-21&code=a%2Bb"


def test_a_secret_in_the_query_is_struck_from_errors(server):
    judge = server.judge(lambda _: error(404, "Nothing at ?api-version=v9&key=hush"), "/v1?api-version=v9&key=hush")
    with pytest.raises(JudgeError, match="api-version=v9") as caught:
        judge.judge(["Hi"], GOOD)
    assert "hush" not in str(caught.value)
