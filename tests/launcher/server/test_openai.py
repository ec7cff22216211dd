"""The official client, against two ranks that split the vocabulary."""

import json
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from typing import Literal

import openai
import pydantic
import pytest

from tests.editing import Editable
from tests.launcher.text.templates import QWEN
from tests.running import GGUFRUN
from tests.serving import started
from tests.zoo import EXACT_TOLERANCE, NEW_TOKENS, PROMPT, TEXT

HELLO = [{"role": "user", "content": "Hello world"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


class Order(pydantic.BaseModel):
    dish: Literal["soup", "crème brûlée"]
    hot: bool


@pytest.mark.slow
def test_two_ranks(zoo, tmp_path, subtests):
    """One launch serves all the checks, whichever process runs this test."""
    specimen = zoo.get("llama")
    model = Editable(specimen.path)
    model.keys["tokenizer.chat_template"] = QWEN
    settings = [f"model={model.save(tmp_path / 'tiny.gguf')}", "mapping.tp_size=2", "dtype=float32"]
    with started(*GGUFRUN, *settings, "kernels=cpu", "engine.context=512") as server:
        for check in (echo, text, best_of, chat, sampling, stop_strings, schema, reasoning, tools, other_routes):
            with subtests.test(check.__name__):
                check(server, specimen)
        server.wait_for(open_requests=0, cache_pages_used=0)
        a_rank_dies(server)


def complete(server, prompt=PROMPT, **options):
    return server.client.completions.create(model="any", prompt=prompt, **{"max_tokens": NEW_TOKENS, **options})


def both_ways(server, **options):
    """A chat completion, after checking that the client puts the same together from the stream."""
    options = {"model": "any", "messages": HELLO, "max_completion_tokens": 12, "seed": 1, **options}
    whole = server.client.chat.completions.create(**options)
    type(whole).model_validate(whole.to_dict())
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(type(chunk).model_validate(chunk.to_dict()))

    def gist(completion):
        return [completion.usage.total_tokens] + [
            (
                c.index,
                c.finish_reason,
                c.message.content or "",
                getattr(c.message, "reasoning_content", None),
                [(call.function.name, call.function.arguments) for call in c.message.tool_calls or []],
                c.logprobs and [entry.bytes for entry in c.logprobs.content],
            )
            for c in completion.choices
        ]

    assert gist(state.current_completion_snapshot) == gist(whole)
    return whole


def echo(server, specimen):
    for new in (0, 1):
        long, short = complete(server, [TEXT, PROMPT], echo=True, logprobs=2, max_tokens=new, temperature=0).choices
        scores = long.logprobs.token_logprobs
        assert len(scores) == len(TEXT) + new and scores[0] is None and long.logprobs.top_logprobs[0] is None
        assert scores[1 : len(TEXT)] == pytest.approx(specimen.logprobs, abs=EXACT_TOLERANCE)
    assert short.logprobs.token_logprobs[-1] == max(short.logprobs.top_logprobs[-1].values())
    [choice] = complete(server, "Hello é<|im_end|> world", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.text_offset) == ("Hello é<|im_end|> world", [0, 5, 6, 6, 7, 17])
    assert choice.logprobs.tokens == ["Hello", " ", r"bytes:\xc3", r"bytes:\xa9", "<|im_end|>", " world"]


def text(server, specimen):
    expected = server.post("/detokenize", tokens=specimen.greedy)["prompt"]
    whole = complete(server, temperature=0)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(PROMPT), NEW_TOKENS)
    chunks = [chunk.choices[0] for chunk in complete(server, temperature=0, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == expected
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert complete(server, max_tokens=None, extra_body={"ignore_eos": True}).usage.completion_tokens == 16


def best_of(server, _):
    options = {"prompt": [PROMPT, TEXT[:5]], "seed": 1, "logprobs": 0}
    every = complete(server, n=4, **options).choices
    by_score = sorted(every, key=lambda choice: (choice.index // 4, -fmean(choice.logprobs.token_logprobs)))
    best = complete(server, n=2, best_of=4, **options).choices
    assert [(choice.index, choice.text) for choice in best] == [*enumerate(by_score[at].text for at in (0, 1, 4, 5))]


def chat(server, _):
    completion = both_ways(server, n=2, logprobs=True, top_logprobs=3)
    first, second = completion.choices
    assert first.message.content != second.message.content  # the default temperature is 1
    assert completion.usage.completion_tokens == len(first.logprobs.content) + len(second.logprobs.content)
    assert b"".join(bytes(e.bytes) for e in first.logprobs.content).decode(errors="replace") == first.message.content
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].logprob >= e.logprob for e in first.logprobs.content)
    prompt = server.post("/tokenize", messages=HELLO)["tokens"]
    assert completion.usage.prompt_tokens == len(prompt)
    assert complete(server, prompt, seed=1, max_tokens=12).choices[0].text == first.message.content
    assert complete(server, TEXT).usage.prompt_tokens_details.cached_tokens == len(TEXT) // 16 * 16


def sampling(server, _):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda seed: complete(server, seed=seed).choices[0].text, [1, 1, 2, None]))
    assert texts[0] == texts[1] and len(set(texts)) == 3
    [world] = server.post("/tokenize", prompt=" world")["tokens"]
    assert complete(server, logit_bias={world: 100}).choices[0].text == " world" * NEW_TOKENS
    greedy = complete(server, temperature=0).choices[0].text
    for narrow in ({"top_p": 0}, {"top_k": 1}, {"min_p": 1}):
        assert complete(server, extra_body=narrow).choices[0].text == greedy
    for penalty in (
        {"frequency_penalty": 2},
        {"presence_penalty": 2},
        {"repetition_penalty": 10},
        {"repeat_penalty": 10},
    ):
        options = {"temperature": 0, "logit_bias": {world: 3}, "max_tokens": 12}
        repeats = [complete(server, **options, extra_body=p).choices[0].text.count(" world") for p in ({}, penalty)]
        assert repeats[1] < repeats[0]


def stop_strings(server, _):
    a, b = server.post("/tokenize", prompt="ab")["tokens"]
    options = {"logit_bias": {a: 100, b: 100}, "temperature": 2, "logprobs": True, "max_completion_tokens": 30}
    free = both_ways(server, **options).choices[0].message.content
    stop = free[20:24]
    [choice] = both_ways(server, stop=["never", stop], **options).choices
    assert (choice.message.content, choice.finish_reason) == (free[: free.index(stop)], "stop")
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content


def schema(server, _):
    options = {"model": "any", "messages": HELLO, "n": 3, "extra_body": NO_THINKING}
    for choice in server.client.chat.completions.parse(response_format=Order, **options).choices:
        assert isinstance(choice.message.parsed, Order) and choice.finish_reason == "stop"
    [closing] = server.post("/tokenize", prompt="}")["tokens"]
    options = {"response_format": {"type": "json_object"}, "logit_bias": {closing: 100}, "extra_body": NO_THINKING}
    assert json.loads(both_ways(server, **options).choices[0].message.content) == {}


def reasoning(server, _):
    message = both_ways(server, extra_body={"chat_template_kwargs": {"enable_thinking": True}}).choices[0].message
    assert message.reasoning_content and message.content == ""


def tools(server, _):
    options = {"tools": [openai.pydantic_function_tool(Order)], "extra_body": NO_THINKING}
    named = {"type": "function", "function": {"name": "Order"}}
    [choice] = both_ways(server, tool_choice=named, max_completion_tokens=None, **options).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Order")
    Order.model_validate_json(call.function.arguments)
    history = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Served."}]
    assert (
        call.function.arguments
        in server.post("/detokenize", tokens=server.post("/tokenize", messages=history)["tokens"])["prompt"]
    )
    assert both_ways(server, messages=history, tool_choice="none", **options).choices[0].message.tool_calls is None


def other_routes(server, _):
    assert [model.id for model in server.client.models.list()] == ["tiny"] == [server.client.models.retrieve("tiny").id]
    assert server.root.get("/health", cast_to=object) == {"status": "ok"}
    before = server.metric("generated_tokens_total")
    assert complete(server).usage.completion_tokens == server.metric("generated_tokens_total") - before


def a_rank_dies(server):
    options = {"max_tokens": 490, "n": 64, "extra_body": {"ignore_eos": True}}
    with ThreadPoolExecutor() as pool:
        stream, whole = complete(server, stream=True, **options), pool.submit(complete, server, **options)
        server.wait_for(open_requests=2)
        [worker] = [member for member in server.family if "worker" in member.cmdline()]
        worker.kill()
        with pytest.raises(openai.APIError) as told:
            list(stream)
        assert told.value.body["type"] == "server_error" and whole.exception().status_code == 503
    _, err = server.process.communicate(timeout=60)
    assert server.process.returncode == 1 and "ggufrun: error" in err and "Traceback" not in err, err
