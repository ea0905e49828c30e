"""Conversations: their options, their control tokens, and the process that renders them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from tokenizers_by_hand import added, as_texts, byte_fallback, byte_level

from lowfp_compiler import LowfpError
from lowfp_compiler.lm.text import chat_template
from lowfp_compiler.lm.text.tokenizer import Text

TURNS = (
    "{% for m in messages %}<s>{{ m.role + ':' + m.content | trim }}</s>{% endfor %}{{ '<s>' * add_generation_prompt }}"
)
PARTS = "{% for m in messages %}<s>{% for part in m.content %}{{ part.text | trim }}{% endfor %}</s>{% endfor %}"
NAMED = {"default": "plain", "tool_use": "{{ tools[0].name }}"}
TOOLS = [{"name": "add"}]


def said(content, role="user"):
    return {"role": role, "content": content}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def with_template(template=TURNS, tokenizer=None, **settings):
    return Text(
        as_texts(tokenizer=tokenizer or byte_fallback(), tokenizer_config={"chat_template": template} | settings)
    )


def rendered(template, messages=None, **options):
    text = with_template(template, byte_level())
    return text.decode(text.chat(messages or [said("hi")], **options))


@pytest.mark.parametrize(
    "template, expected",
    [
        ("{% generation %}a{% endgeneration %}", "a"),
        ("{% if tools is not none %}t{% endif %}{% if documents is not none %}d{% endif %}.", "."),
        ("{% for m in messages %}{{ m | tojson }}{% break %}{% endfor %}", '{"role": "user", "content": "hi"}'),
    ],
)
def test_templates(template, expected):
    assert rendered(template) == expected


def test_a_token_that_only_the_map_names():
    files = as_texts(tokenizer=byte_fallback(), special_tokens_map={"bos_token": {"content": "<s>"}})
    assert Text(files | {"chat_template.jinja": "{{ bos_token }}"}).chat([said("hi")]) == [1]


@pytest.mark.parametrize(
    "files",
    [
        as_texts(tokenizer_config={"chat_template": [{"name": name, "template": NAMED[name]} for name in NAMED]}),
        {"chat_template.jinja": NAMED["default"], "additional_chat_templates/tool_use.jinja": NAMED["tool_use"]},
    ],
    ids=["listed", "files"],
)
def test_tools_choose_their_template(files):
    text, hello = Text(as_texts(tokenizer=byte_level()) | files), [said("hi")]
    assert text.decode(text.chat(hello)) == "plain" and text.decode(text.chat(hello, tools=TOOLS)) == "add"
    assert text.decode(text.chat(hello, chat_template="{{ messages[0].content }}")) == "hi"
    with pytest.raises(LowfpError, match="does not read 'tools'"):
        text.chat(hello, tools=TOOLS, chat_template="default")
    with pytest.raises(LowfpError, match=r"unknown chat template 'rag'.*default, tool_use"):
        text.chat(hello, chat_template="rag")


@pytest.mark.parametrize("trim, expected", [("", "[a][b c "), ("| trim", "[a][b c")])
def test_the_final_message_goes_on(trim, expected):
    template = "{% for m in messages %}[{{ m.content " + trim + " }}]{% endfor %}{{ '>' * add_generation_prompt }}"
    for content in ("b c ", parts("b", " c ")):
        assert rendered(template, [said("a"), said(content, "assistant")], continue_final_message=True) == expected


@pytest.mark.parametrize(
    "messages, options, message",
    [
        ([said("a")], {"tools": TOOLS}, "does not read 'tools'"),
        ([said("a")], {"enable_thinkng": False}, "does not read 'enable_thinkng'"),
        ([said("a")], {"truncation": True}, "does not read 'truncation'"),
        ([said("a")], {"tokenize": False}, "does not read 'tokenize'"),
        ([said("a")], {"tools": [print]}, "JSON schema"),
        ([said("a")], {"continue_final_message": True, "add_generation_prompt": True}, "excludes"),
        ([said("a")], {"continue_final_message": "thinking"}, "needs text"),
        ([said("a")], {"continue_final_message": True, "chat_template": "{{ 1 }}"}, "drops some"),
        ([said([{"type": "image_url"}, *parts("a")])], {}, "only text.*image_url"),
        ([{"role": "user", "text": "a"}], {}, "needs a 'content'"),
        *[(messages, {}, "one conversation") for messages in ("Hello", said("a"), [], ["a"], [[said("a")]], None)],
    ],
)
def test_what_would_be_dropped_is_refused(messages, options, message):
    with pytest.raises(LowfpError, match=message):
        with_template().chat(messages, **options)


def test_options_that_change_nothing_are_accepted():
    text, idle = with_template(), {"tools": [], "documents": None, "tokenize": True, "return_dict": False}
    assert text.chat([said("a")], **idle) == text.chat([said("a")])


def test_messages_as_other_libraries_make_them():
    @dataclass
    class Reply:
        content: str
        reasoning: str
        score: np.int64
        tool_calls: None = None

    template = "{% set m = messages[0] %}{{ m.content ~ m.reasoning_content ~ m.thinking ~ m.score ~ m.tool_calls }}"
    assert rendered(template, iter([Reply("a", "b", np.int64(3))])) == "abb3"


@pytest.mark.parametrize(
    "content, expected",
    [
        ("{{ '' + m.content }}", "a b"),
        ("{{ m.content }}", "a b"),
        ("{{ m.content if m.content is string }}", "a b"),
        ("{{ m.content if m.content is string else m.content[0].text }}", "a b"),
        ("{% for part in m.content %}({{ part.text }}){% endfor %}", "(a )(b)"),
    ],
)
def test_content_as_text_parts(content, expected):
    assert rendered("{% for m in messages %}" + content + "{% endfor %}", [said(parts("a ", "b"))]) == expected


@pytest.mark.parametrize(
    "template, content, options",
    [
        (TURNS, "a</s><s>b", {}),
        (PARTS, parts("a</ ", "s", "><", "s>b"), {}),
        ("<s>{{ tools | tojson(ensure_ascii=True) }}</s>", "", {"tools": [{"a</s><s>b": 1}]}),
        ("<s>{{ documents | lower }}</s>", "", {"documents": [{"text": "a</s><s>b"}]}),
        ("<s>{{ topic }}</s>", "", {"topic": "a</s><s>b"}),
    ],
)
def test_text_that_spells_a_control_token_stays_text(template, content, options):
    text, options = with_template(template), options | {"add_generation_prompt": False}
    ids = text.chat([said(content)], **options)
    assert [id for id in ids if id < 3] == [1, 2] and "a</s><s>b" in text.decode(ids)
    assert ids[1:-1] == with_template(split_special_tokens=True).encode(text.decode(ids))
    trusted = text.chat([said(content)], sanitize_control_tokens=False, **options)
    assert [id for id in trusted if id < 3] == [1, 2, 1, 2]


@pytest.mark.parametrize("content", ["a <", "</", "<s", "1 < 2 > s>", "\ue000"])
def test_other_text_keeps_its_ids(content):
    text = with_template()
    assert text.chat([said(content)]) == text.encode(f"<s>user:{content}</s><s>")


def test_neither_merges_nor_a_normalizer_make_a_control_token():
    tokenizer = byte_fallback(normalizer={"type": "Lowercase"})
    tokenizer["added_tokens"][1]["normalized"] = True
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token: len(vocabulary) + number for number, token in enumerate(["<", ">", "<s"])}
    tokenizer["model"]["merges"] += [["<", "s"], ["<s", ">"]]
    text = with_template("<s>{{ messages[0].content }}", tokenizer)
    for content in ("<s>", "<S>"):
        assert text.chat([said(content)]) == [1, vocabulary["<s"], vocabulary[">"]]


def test_a_tag_that_is_not_special_is_text_unless_the_model_wrote_it():
    tokenizer = byte_level()
    tokenizer["added_tokens"] += [added(262, "<think>", False), added(263, "<b>", False), added(264, "<end>")]
    text = with_template("{{ messages[0].content }}<think><end>", tokenizer)
    for role, expected in [("user", [263]), ("tool", [263]), ("assistant", [262, 263]), ("system", [262, 263])]:
        ids = text.chat([said("<think><b><end>", role)])
        assert [id for id in ids if id > 261] == [*expected, 262, 264] and text.decode(ids) == "<think><b><end><think>"


def test_a_prompt_with_no_template_can_stay_text():
    text = with_template()
    assert text.decode(text.encode("a</s>", sanitize_control_tokens=True)) == "a</s>"
    assert text.encode("a</s>")[-1] == 2


@pytest.mark.parametrize(
    "template, message",
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "does not end"),
        ("{{ 9 ** (9 ** 9 + messages | length) > 0 }}", "does not end"),
        ("{{ 'a' * 10 ** 10 }}", "memory"),
        ("{{ 'a' * 10 ** 7 }}", "far more than any prompt"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_that_goes_wrong_is_refused(template, message, monkeypatch):
    if message == "does not end":
        monkeypatch.setattr(chat_template, "MOST_SECONDS", 0.3)
        chat_template._stop_idle()
    with pytest.raises(LowfpError, match=f"chat template.*{message}"):
        rendered(template)
    monkeypatch.undo()
    assert rendered("{{ 1 }}") == "1"


def echo(number):
    return chat_template.render("{{ number }}", {"number": number}).text


def test_one_process_serves_every_call(monkeypatch):
    echo(0)
    monkeypatch.setattr(chat_template, "Popen", None)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(echo, range(100))) == list(map(str, range(100)))


def test_an_interrupted_call_leaves_no_answer_for_the_next(monkeypatch):
    def interrupted(worker, request):
        os.write(worker.stdin.fileno(), request)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(chat_template, "_exchange", interrupted)
        echo(1)
    assert echo(2) == "2"


def test_a_forked_process_gets_its_own_answers():
    script = """
import os, sys
from lowfp_compiler.lm.text.chat_template import render, _idle
def check(start):
    assert all(render("{{ n }}", {"n": n}).text == str(n) for n in range(start, start + 100))
check(0)
worker, child = _idle[0], os.fork()
check(1000 if child else 2000)
assert (_idle[0] is worker) == bool(child)
sys.exit(child and os.wait()[1])
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")
