"""Which part of a chat is learned, in every template that TRL installs."""

import collections
import re

import numpy as np
import pytest
import tokenizers
import transformers
from transformers.utils.chat_template_utils import render_jinja_template

from overspill._commands.cli import main
from overspill._commands.data.layouts import document_of
from overspill._commands.data.tokens import END_ADDED, NOT_LEARNED, Encoder
from overspill._integrations.chats import replies
from overspill._integrations.chats.chat import RowError
from overspill._integrations.chats.replies import Replies
from training_data import chat, trl_templates, write_rows
from twins import llama

pytest.importorskip("trl")
TEMPLATES = trl_templates()
MARKS = re.compile(r"(\{%-?)\s*(?:end)?generation\s*(-?%\})")
SCHEMA = {"type": "object", "properties": {"k": {"type": "string", "description": "d"}}}
TOOLS = [
    {"type": "function", "function": {"name": "fn", "description": "U9", "parameters": SCHEMA}}
]


def calls(*arguments, content=""):
    made = [
        {"id": f"abcdefgh{n}", "type": "function", "function": {"name": "fn", "arguments": each}}
        for n, each in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def result(content, number=0):
    return said("tool", content, name="fn", tool_call_id=f"abcdefgh{number}")


#: An A must be printed and learned, a B learned if it is printed, and a U never learned.
CHATS = {
    "plain": chat("U1", "A1", ' U2 "x"\n', "A2\n"),
    "system": chat(said("system", "U0"), said("user", "U1"), said("assistant", "A1")),
    "weight": chat("U1", {"content": "U2", "weight": 0}, "U3", "A1"),
    "last weight": chat("U1", "A1", "U3", {"content": "U2", "weight": 0}),
    "ends with the user": chat("U1", "A1", "U2"),
    "call": chat("U1", calls('{"k": "A1"}'), result("U2"), "A2", "U3", "A3", tools=TOOLS),
    "calls": chat(
        "U1",
        calls({"k": "A1"}, {"k": "A2"}, content="B1"),
        result("U2"),
        result("U3", 1),
        said("assistant", "A3"),
        said("user", "U4"),
        calls({"k": "A4"}),
        tools=TOOLS,
    ),
    "reasoning": chat(
        "U1", "<think>B1</think>A1", "U2", {"content": "A2", "reasoning_content": "B2"}
    ),
    "reasoning by another name": chat("U1", {"content": "A1", "reasoning": "B1"}),
    "two replies": chat("U1", "A1", said("assistant", "U2", weight=0), said("user", "U3")),
    "greeting": chat(said("assistant", "A1"), said("user", "U1"), said("assistant", "A2")),
    "empty": chat("U1", "", "U2", "A1"),
    "later system": chat(
        "U1", "A1", said("system", "U2"), said("user", "U3"), said("assistant", "A2")
    ),
    "result as user": chat("U1", "A1", "<tool_response>U2</tool_response>", "A2"),
}


def finder(template):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    found = Replies(tokenizer, "2026-01-02")
    return lambda row: found.find(document_of(row)[0])


def parts(marked):
    return [marked.text[start:end] for start, end in marked.learned]


def test_every_template_has_the_right_mask_or_refuses_with_the_reason():
    refused = collections.defaultdict(dict)
    for name, template in TEMPLATES.items():
        find = finder(template)
        for kind, row in CHATS.items():
            try:
                marked = find(row)
            except RowError as error:
                refused[kind][name] = str(error)
                continue
            learned = re.findall(r"[ABU]\d", " ".join(parts(marked)))
            wanted = set(re.findall(r"A\d", str(row))) | set(re.findall(r"B\d", marked.text))
            assert sorted(learned) == sorted(wanted), (name, kind, marked)
            assert "B2" in learned or "B2" not in str(row), (name, kind)
            for context in ("U0", "U9"):
                assert context in marked.text or context not in str(row), (name, kind)
            assert "\\" not in "".join(parts(marked)), (name, kind)
        if MARKS.search(template):
            compare_with_own_marks(name, find)
        # Short replies that occur in the template's own words, and a user who quotes a reply.
        usual = parts(find(chat("U1", "A1", "U2", "A2")))
        for reply in ("a", "user", "assistant"):
            quoting = chat(f"{reply} {usual[0]}", reply, usual[0], reply)
            assert parts(find(quoting)) == [re.sub(r"A\d", reply, each) for each in usual], name
    assert not {"plain", "weight", "ends with the user", "result as user"} & set(refused)
    reasons = [reason for kind in ("system", "call") for reason in refused[kind].values()]
    assert all(
        re.search("refuses these messages: .|drops (tool calls|messages)", r) for r in reasons
    )
    assert not {"qwen3", "qwen2_5", "llama3_1", "glm4moe", "gptoss"} & set(refused["call"])
    assert prints_the_call(TEMPLATES["qwen3"])
    assert [name for name in refused["call"] if prints_the_call(TEMPLATES[name])] == []


def prints_the_call(template):
    """Whether transformers alone prints a call and its result."""
    messages = [said("user", "U1"), calls({"k": "A1"}), result("U2"), said("assistant", "A2")]
    try:
        ends = {"bos_token": "<s>", "eos_token": "</s>"}
        [text], _ = render_jinja_template([messages], TOOLS, chat_template=template, **ends)
    except Exception:
        return False
    return "A1" in text and "U2" in text


def compare_with_own_marks(name, own):
    """A template that has marks is an independent reference for itself without them."""
    ours = finder(MARKS.sub(r"\1 print '' \2", TEMPLATES[name]))
    for row in (CHATS["plain"], CHATS["call"]):
        try:
            expected = own(row)
        except RowError:
            continue
        ends = {len(expected.text[:end].rstrip()) for _, end in expected.learned}
        if "gemma4_training" not in TEMPLATES:  # TRL's marks did not yet enclose this end of turn.
            marker = "<tool_call|><|tool_response>"
            ends |= {match.end() for match in re.finditer(re.escape(marker), expected.text)}
        found = ours(row)
        assert {len(found.text[:end].rstrip()) for _, end in found.learned} <= ends, name


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3", ["A1<|eot_id|>", "A2<|eot_id|>"]),
        ("qwen3", ["A1<|im_end|>\n", "<think>\n\n</think>\n\nA2<|im_end|>\n"]),
        ("glm4moe", ["\n<think></think>\nA1<|user|>", "\n<think></think>\nA2<|user|>"]),
        (
            "gptoss",
            ["<|channel|>final<|message|>A1<|end|>", "<|channel|>final<|message|>A2<|return|>"],
        ),
    ],
)
def test_the_token_that_ends_a_turn_is_learned(name, expected):
    assert parts(finder(TEMPLATES[name])(chat("U1", "A1", "U2", "A2"))) == expected


def test_every_template_has_the_last_replys_reasoning_learned():
    inline = "<think>\nB1\n</think>\n\nA1"
    rows = [chat("U1", inline), chat("U1", {"content": "A1", "thinking": "B1"}, "U2")]
    learned = set()
    for name, template in TEMPLATES.items():
        find = finder(template)
        for row in rows:
            try:
                marked = find(row)
            except RowError as error:
                assert "outside its generation marks" in str(error), name
                continue
            assert re.findall(r"[ABU]\d", "".join(parts(marked))) == ["B1", "A1"], (name, marked)
            assert "\ufdd0" not in marked.text, name
            learned.add(name)
    assert learned >= {name for name, text in TEMPLATES.items() if not MARKS.search(text)} != set()


@pytest.mark.parametrize(
    ("name", "reply", "expected"),
    [
        ("deepseek_r1_distill", {"content": "<think>B</think>A"}, "<think>B</think>A"),
        ("deepseek_r1_distill", {"content": "A or B</think>A"}, "A or B</think>A"),
        ("deepseek_r1_distill", {"content": "<think>A</think>A"}, "<think>A</think>A"),
        ("deepseekv3_v5", {"content": "<think>B</think>A"}, "<think>B</think>A"),
        ("llama3", {"content": "A", "reasoning": "B"}, "<think>\nB\n</think>\n\nA"),
        ("gemma4", {"content": "A", "reasoning": "B"}, "<|channel>thought\nB\n<channel|>A"),
    ],
)
def test_reasoning_that_is_put_back_takes_the_place_of_none(name, reply, expected):
    if name not in TEMPLATES:
        pytest.skip(f"needs the template {name}")
    find = finder(TEMPLATES[name])
    plain, marked = (find(chat("U1", "<think>C</think>D", "U2", last)) for last in ("Z", reply))
    assert marked.text == re.sub("(</think>)?Z", lambda _: expected, plain.text)
    assert parts(marked) == [part.replace("Z", expected) for part in parts(plain)]


def with_markers_as_tokens(template):
    """Like a base model's tokenizer, whose end token need not end a turn."""
    piece = r"<[^<>\s\"']+>|[\s\S]"
    pieces = {*re.findall(piece, template), *map(chr, range(9, 127)), "<unk>", "<s>", "</s>"}
    ids = {text: number for number, text in enumerate(sorted(pieces))}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(piece), "isolated")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def exported_stops(tokenizer, rows, folder):
    tokenizer.save_pretrained(folder)
    end = tokenizer.eos_token_id
    llama(num_hidden_layers=1, vocab_size=len(tokenizer), eos_token_id=end).save_pretrained(folder)
    places = ["--model", folder, "--data", write_rows(folder / "a.jsonl", rows), "--out", folder]
    flags = ["--steps", "1", "--device", "cpu", "--seq-len", "32", "--packing", "joined"]
    assert main(["train", *map(str, places), *flags]) == 0
    return transformers.GenerationConfig.from_pretrained(folder / "model").eos_token_id


@pytest.mark.slow
def test_every_templates_export_stops_at_the_end_of_a_turn_and_no_earlier(scratch):
    """Each learned stretch is what the model would generate, up to the first token that stops."""
    thinking = chat("U1", "A1", "U2", {"content": "A2", "reasoning_content": "B1"})
    calling = chat(
        "U1", calls({"k": "A1"}, {"k": "A2"}), result("U2"), result("U3", 1), tools=TOOLS
    )
    for name, template in TEMPLATES.items():
        tokenizer = with_markers_as_tokens(template)
        encoder, rows, turns = Encoder(tokenizer, "2026-01-02"), [], []
        for row in (chat("U1", "A1"), thinking, calling):
            try:
                [(tokens, remarks)] = encoder.encode([document_of(row)[0]])
            except RowError as error:
                assert row is calling or "outside its generation marks" in str(error), name
                continue
            assert END_ADDED not in remarks, name
            stretches = np.split(tokens, 1 + np.flatnonzero(np.diff(tokens < NOT_LEARNED)))
            learned = [each.tolist() for each in stretches if each[0] < NOT_LEARNED]
            # gpt-oss ends earlier turns with the marker that also ends its reasoning.
            turns += learned[-1:] if name.startswith("gptoss") else learned
            rows.append(row)
        stops = exported_stops(tokenizer, rows, scratch / name)
        assert turns, name
        for turn in turns:
            stop = np.flatnonzero(np.isin(turn, stops))[0]
            rest = "".join(tokenizer.convert_ids_to_tokens(turn[stop + 1 :]))
            assert rest.strip() in ("", "</s>"), (name, rest)


def test_a_call_is_learned_up_to_the_marker_of_its_result():
    marked = finder(TEMPLATES["glm4moe"])(CHATS["call"])
    assert parts(marked)[0].endswith("</tool_call><|observation|>") and "U9" in marked.text


@pytest.mark.skipif("olmo3_instruct" not in TEMPLATES, reason="needs OLMo 3's template")
def test_a_call_is_learned_up_to_the_end_of_its_turn():
    marked = finder(TEMPLATES["olmo3_instruct"])(CHATS["call"])
    assert parts(marked)[0].endswith("</function_calls><|im_end|>\n")


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_a_calls_arguments_may_have_another_name(key):
    rows = [
        chat("U1", {"content": "", "tool_calls": [{"name": "fn", name: {"k": "A1"}}]})
        for name in (key, "arguments")
    ]
    other, usual = map(finder(TEMPLATES["qwen2_5"]), rows)
    assert other == usual and "A1" in usual.text


def test_sharegpts_calls_are_those_of_messages():
    turns = [("human", "U1"), ("function_call", '{"name": "fn", "arguments": {"k": "A1"}}')]
    turns += [("observation", "U2"), ("gpt", "A2"), ("human", "U3"), ("gpt", "A3")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    find = finder(TEMPLATES["qwen2_5"])
    assert find(row | {"tools": str([TOOLS[0]["function"]])}) == find(CHATS["call"])


def test_ms_swifts_calls_are_those_of_one_reply():
    made = [said("tool_call", str({"name": "fn", "arguments": {"k": k}})) for k in ("A1", "A2")]
    turns = [said("user", "U1"), said("assistant", "B1"), *made]
    turns += [said("tool_response", "U2"), said("tool_response", "U3"), said("assistant", "A3")]
    usual = chat(*CHATS["calls"]["messages"][:5])
    find = finder(TEMPLATES["qwen2_5"])
    assert find(chat(*turns)) == find(usual)


def test_a_templates_own_marks_decide_also_inside_a_macro():
    find = finder(
        "{% macro turn(m) %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}"
        "so {{ m.content }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}<end>"
        "{% endmacro %}{% for m in messages %}{{ turn(m) }}{% endfor %}"
    )
    marked = find(chat("U1", "A1", "U2", {"content": "U3", "weight": 0}, tools=TOOLS))
    assert parts(marked) == ["so A1<end>"]  # Without the marker, the model would never stop.
    assert marked.remarks == {replies.TOOLS_ADDED}


def test_a_templates_date_is_the_runs_first_day():
    assert "02 Jan 2026" in finder(TEMPLATES["llama3_2"])(CHATS["plain"]).text


def test_a_long_chat_is_rendered_no_more_often_than_a_short_one(monkeypatch):
    base, sizes = transformers.PreTrainedTokenizerFast, []
    render = base.apply_chat_template
    find = finder(TEMPLATES["qwen3"])
    find(CHATS["plain"])
    monkeypatch.setattr(
        base, "apply_chat_template", lambda s, m, **k: sizes.append(len(m)) or render(s, m, **k)
    )
    assert len(find(chat(*["U1", "A1"] * 500)).learned) == 500
    assert sizes == [1000, 1000]
