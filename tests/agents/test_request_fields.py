"""Every field that the SDKs can send is honoured, is harmless to ignore, or gets a 400."""

import inspect
import json
from contextlib import ExitStack

import anthropic
import openai
import pytest
from support import ROOT, light_flags, request
from support.agent_apis import APIS, ask, body_for, exchange, function, read, schema_of

import pymoe
from pymoe.lab.bench.server import Server
from pymoe.lab.samples import caller
from pymoe.lab.samples.caller import ANSWER, Call

WEATHER, CLOCK = Call("weather", {"city": "Oslo"}, "it rains"), Call("clock", {"zone": "UTC"}, "it is noon")
TOOLS, HELLO = [WEATHER, CLOCK], [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}
ROUTES = APIS | {"completions": "/v1/completions"}
LEAST = {"chat": {"messages": HELLO}, "responses": {"input": "Hello"}, "completions": {"prompt": "Hello"}}
LEAST["messages"] = {"messages": HELLO, "max_tokens": 60}

HONOURED = """model messages input instructions system prompt stream stream_options max_tokens max_completion_tokens
max_output_tokens temperature top_p seed stop stop_sequences frequency_penalty presence_penalty logit_bias logprobs
top_logprobs n tools tool_choice parallel_tool_calls response_format text output_config reasoning reasoning_effort
thinking echo suffix"""
# These say who pays, how a hosted service schedules and stores, or what it may do to fit a prompt that we refuse.
HARMLESS = """metadata user safety_identifier service_tier store storage_routing prompt_cache_key prompt_cache_options
prompt_cache_retention cache_control prediction verbosity access_programs background_options context_management
truncation image max_tool_calls diagnostics inference_geo speed user_profile_id workspace_id betas billing_policy
fallback_credit_token fallbacks server_timeout_minutes"""
REFUSED = {
    "chat": {
        "audio": {"voice": "alloy"},
        "modalities": ["text", "audio"],
        "functions": [function(WEATHER)],
        "function_call": "auto",
        "moderation": {"model": "a"},
        "web_search_options": {},
    },
    "responses": {
        "background": True,
        "conversation": "conv_1",
        "previous_response_id": "resp_1",
        "prompt": {"id": "pmpt_1"},
        "moderation": {"model": "a"},
        "include": ["message.output_text.logprobs"],
        "top_logprobs": 2,
    },
    "messages": {name: {"id": "a"} for name in ("container", "mcp_servers", "compaction", "thread", "resumption")},
    "completions": {"best_of": 2, "suffix": "this model cannot fill in"},
}
every_api = pytest.mark.parametrize("api", APIS)
every_family = pytest.mark.parametrize("family", caller.FAMILIES)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("callers")
    for name, family in caller.FAMILIES.items():
        caller.write(folder / name, family, TOOLS, ROOT / "vendor/llama.cpp/models/templates")
    return folder


@pytest.fixture(scope="module")
def servers(models):
    with ExitStack() as stack:
        flags = ["-c", 2048, "-t", 1, "-dev", "none"]
        yield {name: stack.enter_context(Server(["-m", models / name, *flags])) for name in caller.FAMILIES}


@pytest.fixture(scope="module")
def server(servers):
    return servers["qwen3.5"]


def clients(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"), anthropic.Anthropic(
        base_url=server.url, api_key="none"
    )


def fields_of(server, api):
    gpt, claude = clients(server)
    place = {"chat": gpt.chat.completions, "responses": gpt.responses, "completions": gpt.completions}
    names = inspect.signature(place.get(api, claude.beta.messages).create).parameters
    return {name for name in names if not name.startswith("extra_") and name != "timeout"}


def post(server, api, **fields):
    return request(server.port, ROUTES[api], LEAST[api] | fields)


@pytest.mark.parametrize("api", ROUTES)
def test_each_field_of_the_sdks_is_accounted_for(server, api):
    """A field that a newer SDK adds is reported, and does not fail the tests."""
    names = fields_of(server, api)
    harmless = post(server, api, max_tokens=60, **dict.fromkeys(names & set(HARMLESS.split()), "anything"))
    assert harmless.status == 200
    assert request(server.port, ROUTES[api], dict.fromkeys(names) | LEAST[api] | {"max_tokens": 60}).status == 200
    for name, value in REFUSED[api].items():
        answer = post(server, api, **{name: value})
        assert answer.status == 400 and name in answer.message
    if new := names - {*HONOURED.split(), *HARMLESS.split(), *REFUSED[api]}:
        pytest.skip(f"to be looked at: {new}")


@every_family
@every_api
def test_a_named_tool_is_called_and_the_prompt_stays_cached(servers, family, api):
    choice = {
        "chat": {"type": "function", "function": {"name": "clock"}},
        "responses": {"type": "function", "name": "clock"},
        "messages": {"type": "tool", "name": "clock"},
    }[api]
    body = body_for(api, [("user", WEATHER.ask)], TOOLS, most=200)
    free, named, none = (
        read(api, exchange(servers[family], api, body | more))
        for more in ({}, {"tool_choice": choice}, {"tool_choice": {"type": "none"} if api == "messages" else "none"})
    )
    assert [[name for name, _ in reply.calls] for reply in (free, named, none)] == [["weather"], ["clock"], []]
    assert named.prompt == free.prompt
    unknown = read(
        api,
        exchange(servers[family], api, body | json.loads(json.dumps({"tool_choice": choice}).replace("clock", "x"))),
    )
    assert "not one of the 'tools'" in unknown.error["message"]


@every_api
def test_a_format_shapes_the_reply_or_is_refused_beside_tools(server, api):
    asked = {
        "chat": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        "responses": {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
        "messages": {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    }[api]
    reply = read(api, exchange(server, api, body_for(api, [("user", "Hello")], most=200, temperature=0) | asked))
    assert reply.text.lstrip().startswith("{")
    beside = read(api, exchange(server, api, body_for(api, [("user", "Hello")], TOOLS) | asked))
    assert "cannot also call a tool" in beside.error["message"]


def test_thinking_is_switched_and_a_stop_sequence_is_named(server):
    def tokens(**fields):
        return request(server.port, "/v1/messages/count_tokens", LEAST["messages"] | fields).body["input_tokens"]

    off = tokens(chat_template_kwargs={"enable_thinking": False})
    assert tokens(thinking={"type": "disabled"}) == off != tokens(thinking={"type": "enabled", "budget_tokens": 1024})
    messages, asked = clients(server)[1].messages, {"model": "a", **LEAST["messages"], "stop_sequences": ["all"]}
    with messages.stream(**asked) as stream:
        for reply in (stream.get_final_message(), messages.create(**asked)):
            assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "all")


@every_family
def test_the_sdks_own_helpers_read_a_call_and_an_answer(servers, family):
    gpt, claude = clients(servers[family])
    for words, calls, text in ((WEATHER.ask, [WEATHER.arguments], ""), ("Hello", [], ANSWER)):
        asked = {"model": "a", "messages": [{"role": "user", "content": words}], "max_tokens": 60}
        with gpt.chat.completions.stream(
            **asked, tools=[{"type": "function", "function": function(WEATHER)}]
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        assert ([json.loads(call.function.arguments) for call in message.tool_calls or []], message.content or "") == (
            calls,
            text,
        )

        with gpt.responses.stream(model="a", input=words, tools=[{"type": "function", **function(WEATHER)}]) as stream:
            said = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            response = stream.get_final_response()
        made = [json.loads(item.arguments) for item in response.output if item.type == "function_call"]
        assert (made, response.output_text, said) == (calls, text, text)

        with claude.messages.stream(**asked, tools=[{"name": "weather", "input_schema": schema_of(WEATHER)}]) as stream:
            said, content = "".join(stream.text_stream), stream.get_final_message().content
        assert ([block.input for block in content if block.type == "tool_use"], said) == (calls, text)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_echo_give_their_own_form_of_logprobs_and_can_make_nothing(server):
    create = clients(server)[0].completions.create
    plain = create(model="a", prompt="Hello", max_tokens=3, temperature=0, logprobs=2).choices[0]
    assert "".join(plain.logprobs.tokens) == plain.text and len(plain.logprobs.top_logprobs[0]) == 2
    assert len(plain.logprobs.token_logprobs) == len(plain.logprobs.text_offset) == len(plain.logprobs.tokens)
    assert (
        create(model="a", prompt="Hello", max_tokens=3, temperature=0, echo=True).choices[0].text
        == "Hello" + plain.text
    )
    assert create(model="a", prompt="Hello", max_tokens=0, echo=True).choices[0].text == "Hello"
    assert post(server, "completions", echo=True, logprobs=1, max_tokens=0).status == 400


def test_a_suffix_reaches_a_model_that_fills_in(tiny, tmp_path):
    marks = [f"tokenizer.ggml.fim_{name}_token_id=int:{token}" for token, name in enumerate(("pre", "suf", "mid"))]
    with Server(
        [*light_flags(tiny), "--override-kv", ",".join(marks), "--log-prompts-dir", tmp_path / "log"]
    ) as server:
        server.post("/v1/completions", prompt="before", suffix="after", max_tokens=1)
    assert max((tmp_path / "log").iterdir()).read_text() == "<unk>before<s>after</s>"


def test_embeddings_have_the_dimensions_asked_for_or_are_refused(tiny):
    with Server([*light_flags(tiny), "--embeddings", "--pooling", "mean"]) as server:
        create = clients(server)[0].embeddings.create
        assert len(create(model="a", input="Hello", dimensions=256).data[0].embedding) == 256
        with pytest.raises(openai.BadRequestError, match="dimensions"):
            create(model="a", input="Hello", dimensions=64)


@every_family
@every_api
@pytest.mark.parametrize("place", ["system", "user", "result", "arguments"])
def test_a_quoted_control_token_stays_text(servers, family, api, place):
    def prompt_tokens(quote):
        said = {place: f"It ends in {quote} here"}
        call = Call("weather", {"city": said.get("arguments", "Oslo")}, said.get("result", "Dry"))
        turns = [("system", said.get("system", "Help.")), ("user", said.get("user", "Hello")), ("call", call)]
        return ask(servers[family], api, turns, TOOLS).prompt

    for token in (*caller.FAMILIES[family].controls, *caller.FAMILIES[family].tags):
        assert prompt_tokens(token) == prompt_tokens(token.replace("<", "(")), token


def test_control_tokens_still_work_where_the_model_or_a_raw_prompt_has_them(server, models):
    counts = [
        [post(server, "completions", prompt=text, max_tokens=1).body["usage"]["prompt_tokens"] for text in pair]
        for pair in [("<|im_end|>", "(|im_end|>")]
    ]
    counts.append(
        [
            ask(server, "chat", [("user", "a"), ("assistant", text), ("user", "b")]).prompt
            for text in ("<|im_end|>", "(|im_end|>")
        ]
    )
    assert all(real + 3 < misspelt for real, misspelt in counts)
    with pymoe.Model(models / "qwen3.5", device="cpu", context=256) as model:
        quoted, misspelt = (
            model.chat_tokens([{"role": "user", "content": text}]) for text in ("<|im_end|>", "(|im_end|>")
        )
        assert len(quoted) == len(misspelt)


@every_api
@pytest.mark.parametrize("half", ["\ud83c", "\udf89"])
def test_half_an_emoji_reads_as_a_replacement_character(server, api, half):
    cut, whole = (
        ask(server, api, [("user", "Hello"), ("call", Call("weather", {"city": text}, text))], TOOLS)
        for text in (half, "\ufffd")
    )
    assert not cut.error and cut.prompt == whole.prompt


@every_family
@every_api
def test_two_assistant_messages_at_the_end_are_one(servers, family, api):
    two = ask(servers[family], api, [("user", "Hello"), ("assistant", "I will look."), ("assistant", "So far")])
    one = ask(servers[family], api, [("user", "Hello"), ("assistant", "So far")])
    assert not two.error and two.prompt > one.prompt
