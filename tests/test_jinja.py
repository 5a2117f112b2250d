"""The template language, held to Jinja as transformers sets it up, and its limits."""

import resource
import subprocess

import pytest

from support import jinja_cases
from support.protocol import Client, refusal
from support.serve import serving
from support.templates import ARGUMENTS, HI, LLAMA_CPP, PLAIN_TOOLS, TOOLS, by_jinja, call, fetched

BREAK = "\u241e"


def by_lanecast(tiny, source, requests):
    """What it renders with each set of variables. An error's message brings that out."""
    (tiny / "chat_template.jinja").write_text(f"{{% set all %}}{source}{{% endset %}}{{{{ raise_exception(all) }}}}")
    with serving(tiny, "--backend", "cpu") as url:
        messages = [refusal(Client(url).chat(HI, chat_template_kwargs=variables)) for variables in requests]
    return [message.partition("invalid operation: ")[2].rpartition(" (in chat:")[0] or message for message in messages]


def test_tests_filters_and_methods(tiny):
    data = "".join(f"{{% set {name} = {value!r} %}}" for name, value in jinja_cases.DATA.items())
    cases = [f"{{% with %}}{data}{case}{{{{ '{BREAK}' }}}}{{% endwith %}}" for case in jinja_cases.cases()]
    wanted = {case: text for case in cases if (text := by_jinja(case)) is not None}
    assert len(wanted) > 700
    (got,) = by_lanecast(tiny, "".join(wanted), [{}])
    assert got.count(BREAK) == len(wanted), got
    for (case, text), own in zip(wanted.items(), got.split(BREAK), strict=False):
        assert own + BREAK == text, case.replace(data, "")


@pytest.mark.full
def test_the_templates_that_llama_cpp_keeps(tiny):
    turns = [{"role": role, "content": f" {role} é\n"} for role in ["system", "user", "assistant", "user"]]
    calling = {"role": "assistant", "content": "", "tool_calls": [call("weather", ARGUMENTS)]}
    result = {"role": "tool", "tool_call_id": "a1b2c3d4e", "name": "weather", "content": '{"sky": "clear"}'}
    thinking = calling | {"reasoning_content": "Hm.", "thinking": "Hm."}
    conversations = [(turns, None), (turns[1:], None), (turns, TOOLS), ([*turns, thinking, result], TOOLS[:1])]
    conversations += [([*turns, calling, result, *turns[2:]], PLAIN_TOOLS), (turns[1:], PLAIN_TOOLS)]
    tokens = {"bos_token": "<s>", "eos_token": "</s>", "functions": "[]", "datetime": "Monday"}
    # As variables of their own, they also reach the templates whose calls lanecast cannot read.
    requests = [tokens | {"given": given, "enable_thinking": given[1] is not None} for given in conversations]
    files = sorted(fetched(LLAMA_CPP).iterdir())
    assert len(files) == 68
    for file in files:
        source = "{% set messages, tools = given %}" + file.read_text().removesuffix("\n")
        wanted = [by_jinja(source, add_generation_prompt=True, **request) for request in requests]
        assert any(wanted), file.name
        for want, got in zip(wanted, by_lanecast(tiny, source, requests), strict=True):
            assert want is None or got.replace("\ufdd0", "") == want, file.name


def looping(start, step):
    body = f"{{% for a in range(999) %}}{{% for b in range(999) %}}{{% set ns.x = {step} %}}"
    return f"{{% set ns = namespace(x={start}) %}}{body}{{% endfor %}}{{% endfor %}}{{{{ ns.x }}}}"


BOMBS = {
    "lists": (looping("[]", "[ns.x]"), "nested over 160 levels"),
    "dicts": (looping("0", "dict(x=ns.x)"), "nested over 160 levels"),
    "a doubled list": (looping("[]", "[ns.x, ns.x]"), "more steps or memory"),
    "a doubled string": (looping("'a'", "ns.x ~ ns.x"), "more steps or memory"),
    "namespaces": (looping("0", "namespace(x=ns.x)"), "cannot be stored in a namespace"),
    "a ring": (looping("0", "[ns]"), "cannot be stored in a namespace"),
    "line by line": ("{% set x = [x] %}" * 50_000, "nested over 160 levels"),
    "a macro": ("{% macro m(x) %}{{ m([[[[x]]]]) }}{% endmacro %}{{ m(0) }}", "recursion limit"),
    "brackets": ("{{ " + "[" * 50_000 + "]" * 50_000 + " }}", "levels of brackets"),
    "filters": ("{{ [0]" + "|batch(1)" * 50_000 + " }}", "levels of brackets and filters"),
    "operators": ("{{ x" + " + x" * 50_000 + " }}", "operators"),
    "attributes": ("{{ x" + ".x" * 50_000 + " }}", "operators"),
    "branches": ("{% if x %}" + "{% elif x %}" * 50_000 + "{% endif %}", "branches"),
    "a repeated string": ("{% set x = ['a' * 99999999, 'b' * 99999999] * 2 %}", "more steps or memory"),
    "padding": ("{{ 'a'.center(2000000000) }}", "more steps or memory"),
    "indentation": ("{{ range(9999) | list | tojson(indent=99999) }}", "more steps or memory"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_template_past_a_limit_is_refused_quickly(lanecast, tiny, name):
    source, cause = BOMBS[name]
    (tiny / "chat_template.jinja").write_text(source)
    command = lanecast.command("chat", tiny, "--prompt", "hi", "--backend", "cpu")

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (160 << 20, 160 << 20))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    result = subprocess.run(command, capture_output=True, text=True, env=lanecast.env, preexec_fn=cap, check=False)
    assert result.returncode == 1, result.stderr
    assert result.stderr.startswith("error[CHAT_TEMPLATE]")
    assert cause in result.stderr
