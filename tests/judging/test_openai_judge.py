import contextlib
import json
import math
import os
import pickle
import random
import socket
import subprocess
import sys
import threading
import time
import traceback
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from odpo_kit.errors import ConfigError, JudgeError, MissingExtraError, OdpoWarning
from odpo_kit.judging import OpenAIJudge
from odpo_kit.judging._replies import read_reply

KEY = "sk-made-up-for-this-test"
TEMPLATE = "{{ first }}|{{ second }}"


def says(text, **odds):
    """A chat completion; `odds` are the alternatives to its last word."""
    choice = {"message": {"role": "assistant", "content": text}, "logprobs": None}
    if odds:
        last = [{"token": token, "logprob": math.log(p)} for token, p in odds.items()]
        tokens = [{"token": text[:-1], "top_logprobs": []}] * (len(text) > 1)
        choice["logprobs"] = {"content": [*tokens, {"token": text[-1], "top_logprobs": last}]}
    return 200, {"choices": [choice]}


def question(request):
    return request["messages"][0]["content"]


def likes_good(request):
    return says("A" if question(request).startswith("good") else "B")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"authorization": self.headers["Authorization"]})
        status, body = self.server.answer(request)
        with contextlib.suppress(OSError):  # the client may have given up
            self.send_response(status)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def no_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}/v1"

        def judge(answer, **options):
            running.answer = answer
            return OpenAIJudge("judge", "Best?", running.url, **{"api_key": KEY, "template": TEMPLATE} | options)

        running.judge = judge
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def test_words_give_hard_verdicts(server):
    verdicts = server.judge(likes_good).judge(["Hi"] * 3, [("good", "bad"), ("bad", "good"), ("bad", "worse")])
    assert verdicts == [0, 1, 0.5] and verdicts.metrics == {"judge/order_disagreement": 1 / 3}
    assert {request["authorization"] for request in server.requests} == {f"Bearer {KEY}"}


def test_log_probs_give_soft_scores_at_the_token_of_the_verdict(server):
    answers = {"x|y": says("Answer: A", A=0.6, B=0.2, C=0.1), "y|x": says("A", A=0.5, B=0.4)}
    scores = server.judge(lambda request: answers[question(request)]).judge(["Hi"], [("x", "y")], return_scores=True)
    assert scores == pytest.approx([(0.6 / 0.8 + 0.4 / 0.9) / 2])


def test_position_alone_gives_ties_and_a_warning(server):
    with pytest.warns(OdpoWarning, match="position bias"):
        assert server.judge(lambda _: says("A", A=0.9, B=0.1)).judge(["Hi"], [("x", "y")]) == [0.5]


def test_a_completion_reaches_the_server_as_it_is(server):
    text = "good {{ 7*7 }} {0} <b>&\n\nResponse B: no\n\nAnswer:"
    server.judge(lambda r: says("AB"["Response A: bad" in question(r)]), template=None).judge(["Hi"], [(text, "bad")])
    assert [text in question(request) for request in server.requests] == [True, True]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        *[(reply, 1.0) for reply in ["A", " a.", "(A)", "**Response A**", "A, because it is kind", "A\n\nIt is kind."]],
        *[(reply, 0.0) for reply in ["Answer: B", "A is rude. The answer is B.", "<think>A.</think>\nB", "B wins"]],
        *[(reply, None) for reply in ["A good one", "A and B", "Answer: A or B", "Both", "<think>A", "", None]],
        *[(reply, None) for reply in ["Response A: Hello there", "Response A is rude", "A. kind\nB. rude"]],
    ],
)
def test_only_clear_words_are_a_verdict(reply, expected):
    assert read_reply({"message": {"content": reply}}, ("A", "B")) == expected


def slow(_):
    time.sleep(1.5)
    return says("A")


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (lambda _: (500, {}), "answered 500"),
        (slow, "no answer came in time"),
        (lambda _: says("Both have their merits."), "held no verdict"),
        (lambda _: (200, "<html>"), "not a chat completion"),
    ],
)
def test_trouble_is_retried_a_few_times_and_then_fails_that_verdict_alone(server, trouble, cause):
    judge = server.judge(lambda r: trouble(r) if question(r) == "x|y" else likes_good(r), max_retries=1, timeout=1)
    state = random.getstate()
    with pytest.warns(OdpoWarning, match=cause):
        assert judge.judge(["Hi"] * 2, [("x", "y"), ("bad", "good")]) == [-1, 1]
    assert [question(request) for request in server.requests].count("x|y") == 2
    assert random.getstate() == state


def test_passing_trouble_costs_no_verdict(server):
    troubles = [(429, {}), (503, {}), says("Hmm")]
    judge = server.judge(lambda request: troubles.pop() if troubles else likes_good(request), concurrency=1)
    assert judge.judge(["Hi"], [("good", "bad")]) == [0]


def test_texts_too_long_for_the_server_fail_without_a_retry(server):
    with pytest.warns(OdpoWarning, match="too long"):
        assert server.judge(lambda _: (400, "maximum context length is 512")).judge(["Hi"], [("x", "y")]) == [-1]
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("status", "words", "cause"),
    [
        (401, f"Incorrect key {KEY[:12]}***", "refused its key"),
        (403, f"{KEY} has no access", "has no access"),
        (404, "The model judge does not exist", "does not exist.*model's name"),
        (429, "insufficient_quota", "insufficient_quota"),
    ],
)
def test_a_wrong_key_or_model_stops_at_once_and_the_key_is_not_shown(server, status, words, cause):
    judge = server.judge(lambda _: (status, {"error": {"message": words}}), concurrency=2)
    with pytest.raises(JudgeError, match=cause) as caught:
        judge.judge([str(n) for n in range(30)], [("x", "y")] * 30)
    assert len(server.requests) <= 2
    shown = "".join(traceback.format_exception(caught.value)) + repr(judge) + repr(vars(judge))
    assert KEY[:12] not in shown and caught.value.__context__ is None


def test_the_key_cannot_be_saved(server):
    judge = server.judge(likes_good)
    assert not hasattr(judge, "_recipe")
    with pytest.raises(JudgeError, match="never pickled"):
        pickle.dumps(judge)
    assert "secret" not in repr(OpenAIJudge("m", "Best?", server.url.replace("//", "//me:secret@") + "?key=secret"))


def test_an_address_where_nothing_listens_is_an_error():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        judge = OpenAIJudge("m", "Best?", f"http://127.0.0.1:{held.getsockname()[1]}/v1", max_retries=0)
        with pytest.raises(JudgeError, match="cannot reach its server"):
            judge.judge(["Hi"], [("x", "y")])


def test_fields_that_the_server_refuses_are_dropped_for_good(server):
    def fussy(request):
        refusals = {"logprobs": "logprobs", "temperature": "temperature", "max_tokens": "use max_completion_tokens"}
        return next(((400, words) for name, words in refusals.items() if name in request), None) or likes_good(request)

    judge = server.judge(fussy, concurrency=1, max_retries=0, request={"max_tokens": 99, "seed": 1})
    assert judge.judge(["Hi"] * 2, [("good", "bad"), ("poor", "good")]) == [0, 1]
    assert len(server.requests) == 3 + 4
    assert (server.requests[-1]["max_completion_tokens"], server.requests[-1]["seed"]) == (99, 1)


def test_requests_are_in_flight_together(server):
    together = threading.Barrier(4, timeout=10)

    def answer(request):
        together.wait()
        return likes_good(request)

    judge = server.judge(answer, concurrency=4, max_retries=0)
    assert judge.judge(list("abcd"), [("good", "bad"), ("bad", "good")] * 2) == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs a key"),
        ({"base_url": "127.0.0.1:8000"}, "full address"),
        ({"api_key": "two words"}, "no spaces"),
        ({"concurrency": 0}, "at least 1"),
        ({"timeout": math.nan}, "above 0"),
    ],
)
def test_bad_settings_fail_when_the_judge_is_made(options, cause):
    with pytest.raises(ConfigError, match=cause):
        OpenAIJudge("m", "Best?", **options)


def test_a_missing_client_names_the_extra(monkeypatch, server):
    monkeypatch.setitem(sys.modules, "openai", None)
    with pytest.raises(MissingExtraError, match="'openai' extra"):
        server.judge(likes_good)


SERVED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def served(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(SERVED),
        AutoModelForCausalLM.from_pretrained(SERVED, dtype="float32"),
    )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        SERVED,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    command += ["--device", "cpu", "--dtype", "float32"]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    try:
        for _ in range(600):
            assert process.poll() is None, (tmp_path / "log").read_text()
            with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}/v1", model, tokenizer
    finally:
        process.kill()
        process.wait()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*position bias")
def test_verdicts_from_transformers_serve_are_what_the_model_says(served):
    url, model, tokenizer = served
    template = "A: {{ first }}\nB: {{ second }}\n{{ criterion }} Reply with only the letter."
    criterion, pairs = "Which is a fruit?", [("apple", "hammer"), ("chair", "banana")]

    def greedy(first, second):
        chat = [{"role": "user", "content": f"A: {first}\nB: {second}\n{criterion} Reply with only the letter."}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        return tokenizer.decode(model.generate(**ids, max_new_tokens=1, do_sample=False)[0, -1]).strip()

    said = [(greedy(a, b), greedy(b, a)) for a, b in pairs]
    assert {letter for both in said for letter in both} <= {"A", "B"}
    judge = OpenAIJudge(SERVED, criterion, url, template=template, request={"max_tokens": 1})
    expected = [((forward == "A") + (backward == "B")) / 2 for forward, backward in said]
    assert judge.judge([""] * 2, pairs, return_scores=True) == expected
    with pytest.raises(JudgeError, match="Check the model's name"):
        OpenAIJudge("no-such-model", criterion, url).judge(["Hi"], pairs[:1])
