"""What is learned of a row, whatever its columns are called and whatever lies beside them."""

import json

import numpy as np
import pytest
import tokenizers
import transformers

import overspill
from commands.data.test_data import as_csv, as_parquet
from overspill._commands.data.columns import Columns
from overspill._commands.data.tokens import NOT_LEARNED, open_tokenizer
from overspill._integrations.chats.template import read_template
from training_data import chat, corpus_of, stored

PLAIN = "user: Q<end>assistant: [A<end>]"
TURNS = chat("Q", "A")["messages"]
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
READY = {"input_ids": [48, 32], "labels": [-100, 32]}  # Q and A.


@pytest.fixture
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@pytest.fixture
def read(tokenizer, scratch):
    def corpus(content, columns="", name="a.jsonl"):
        if not isinstance(content, str | bytes):
            content = json.dumps(content)
        (scratch / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return corpus_of(scratch / name, tokenizer, columns=columns)

    return corpus


@pytest.fixture
def shown(read, tokenizer):
    def text(*given):
        """With what is learned in brackets."""
        tokens = stored(read(*given))
        stretches = np.split(tokens, 1 + np.flatnonzero(np.diff(tokens < NOT_LEARNED)))
        texts = [(tokenizer.decode(s % NOT_LEARNED), s[0] < NOT_LEARNED) for s in stretches]
        return "".join(f"[{text}]" if learned else text for text, learned in texts)

    return text


def test_the_usual_names_of_a_question_and_its_answer(shown):
    for row in (
        {"question": "Q", "answer": "A"},
        {"Problem": "Q", "Solution": "A", "answer": "short", "level": 5},
        {"query": "Q", "response": "A"},
        {"input": "Q", "output": "A"},
        {"inputs": "Q", "targets": "A"},
        {"input": TURNS[:1], "output": "A"},
        {"conversation": TURNS},
        {"messages": TURNS[:1], "completion": "A"},
    ):
        assert shown(row) == PLAIN, row
    row = {"question": "Q", "answer": "A"}
    assert shown(as_csv([row]), "", "a.csv") == shown(as_parquet([row]), "", "a.parquet") == PLAIN
    assert shown({"question": "Q", "answer": 2.5}) == PLAIN.replace("A", "2.5")


def test_a_blank_answer_is_not_learned(shown):
    table = "question,answer\nQ,A\nTotal,\n"
    assert shown(table, "", "a.csv") == f"{PLAIN}user: Total<end>assistant: <end>"


def test_a_template_file_is_jinja_or_whole_json(tokenizer, scratch):
    source, file = tokenizer.chat_template, scratch / "template"
    config = json.dumps({"chat_template": source})
    for text in (source, config, json.dumps(source)):
        file.write_text(text, "utf-16")
        assert read_template(file, tokenizer) == source
    for text in (config[:-1] + ",}", f"// Mine\n{config}"):
        file.write_text(text)
        with pytest.raises(overspill.ConfigError, match="it is not JSON"):
            read_template(file, tokenizer)


def test_a_list_of_messages_is_a_chat(shown):
    marked = [turn | {"loss_mask": 1} for turn in TURNS]
    for turns in (TURNS, SHAREGPT, marked):
        for text in (f"{json.dumps(turns)}\n" * 2, json.dumps([turns] * 2, indent=1)):
            assert shown(text) == PLAIN * 2, text
    assert shown(json.dumps([{"role": "author", "text": "T"}] * 2)) == "[T<end>T<end>]"


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (READY | {"text": "QA"}, "Q[A]"),
        (READY | {"messages": TURNS}, "Q[A]"),
        ({"input_ids": [48, 32], "loss_mask": [0, 1]}, "Q[A]"),
        ({"input_ids": [48, 32], "assistant_mask": [0, 1]}, "Q[A]"),
        ({"prompt": "Q", "completion": "A", "text": "other"}, "Q[A<end>]"),
        ({"prompt": "Q", "completion": "A", "instruction": "I", "output": "O"}, "Q[A<end>]"),
        ({"prompt": TURNS[:1], "completion": TURNS[1:]} | chat("X", "Y"), PLAIN),
        ({"conversations": SHAREGPT, "text": "Q A"}, PLAIN),
        ({"instruction": "Q", "output": "A", "text": "### Q ### A", "prompt": "### Q"}, PLAIN),
        ({"problem": "Q", "solution": "A", "messages": TURNS, "prompt": "Q"}, PLAIN),
        ({"prompt": "Q", "text": "T"}, "[T<end>]"),
    ],
)
def test_labels_and_replies_win_over_their_source(row, expected, shown):
    assert shown(row) == expected


def test_a_model_without_a_template_learns_the_text_beside_a_chat(read, shown, tokenizer):
    tokenizer.chat_template, row = None, {"instruction": "Q", "output": "A"}
    assert shown(row | {"text": "Q A"}) == "[Q A<end>]"
    with pytest.raises(overspill.ConfigError, match="--chat-template"):
        read(row)


def test_a_processors_template_serves_a_tokenizer_that_has_none(tokenizer, scratch):
    template, tokenizer.chat_template = tokenizer.chat_template, None
    tokenizer.save_pretrained(scratch)
    assert open_tokenizer(str(scratch), optional=False).chat_template is None
    (scratch / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert open_tokenizer(str(scratch), optional=False).chat_template == template


def test_tools_that_the_template_drops_are_read_before_the_question(shown):
    tools = [{"type": "function", "function": {"name": "fn"}}]
    assert shown(chat("Q", "A", tools=tools)) == PLAIN.replace("Q", f"{json.dumps(tools)}\n\nQ")
    assert shown(chat("Q", "A", tools=tools, system="Use fn.")) == f"system: Use fn.<end>{PLAIN}"


def test_an_answer_that_is_not_learned_is_named(read):
    for row in ({"text": "T", "output": "O"}, chat("Q", "A", output="O")):
        (remark,) = read(row).summary.remarks
        assert 'To learn their "output"' in remark
    assert not read(chat("Q", "So, O.", output="O")).summary.remarks


@pytest.mark.parametrize(
    ("row", "before"),
    [
        (chat("Q", "A", system="S"), "system: S<end>user: Q"),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, "system: S<end>user: Q"),
        (
            {"messages": [{"role": "system", "content": "S"}, *TURNS], "system": "S"},
            "system: S<end>user: Q",
        ),
        (
            {"messages": [{"role": "system", "content": "T"}, *TURNS], "system": "S"},
            "system: S\n\nT<end>user: Q",
        ),
        (chat("Q", "A", context="C"), "user: C\n\nQ"),
        (chat("C Q", "A", context="C"), "user: C Q"),
        (chat("Q", "A", context="A"), "user: A\n\nQ"),
        (chat("Q", "A", contexts=["C", "D"]), "user: C\n\nD\n\nQ"),
        ({"conversations": SHAREGPT, "input": "C"}, "user: C\n\nQ"),
        ({"prompt": TURNS[:1], "completion": "A", "context": "C"}, "user: C\n\nQ"),
        ({"question": "Q", "context": "C", "answer": "A"}, "user: Q\n\nC"),
        ({"Body": "C", "Question": "Q", "Answer": "A"}, "user: Q\n\nC"),
        (chat("Q", "A", document="C"), "user: C\n\nQ"),
        (chat("Q", "A", system_instruction="S"), "system: S<end>user: Q"),
        ({"question": "Q", "A": "x", "B": 2, "answer": "A"}, "user: Q\n\nA. x\nB. 2"),
        ({"instruction": "Q", "text": "C", "output": "A"}, "user: Q\n\nC"),
        ({"instruction": "I", "question": "Q", "output": "A"}, "user: I\n\nQ"),
        (
            {"prompt": "Q", "response": "A", "history": [["H", "I"]]},
            "user: H<end>assistant: [I<end>]user: Q",
        ),
    ],
)
def test_what_a_reply_depends_on_is_read_before_it(row, before, shown):
    assert shown(row) == f"{before}<end>assistant: [A<end>]"


def test_columns_named_by_letters_are_choices_only_if_the_answer_is_a_letter(shown):
    assert shown({"question": "Q", "a": 1, "b": 2, "answer": 3}) == PLAIN.replace("A", "3")


def test_reasoning_in_a_column_of_its_own_is_learned_once(shown):
    inline = "<think>\nR\n</think>\n\nA"
    for row in (
        {"Question": "Q", "Complex_CoT": "R", "Response": "A"},
        {"messages": TURNS[:1], "reasoning": "R", "answer": "A"},
        {"question": "Q", "reasoning_content": "R", "answer": inline},
    ):
        assert shown(row) == PLAIN.replace("A", inline), row
    assert shown({"input": TURNS[:1], "output": "A", "reasoning": "off"}) == PLAIN


def test_a_reply_is_learned_under_each_name_of_its_speaker(shown):
    for speaker in ("ai", "Chatbot", "bing", "bard"):
        assert shown([SHAREGPT[0], {"from": speaker, "value": "A"}, *SHAREGPT]) == PLAIN * 2


def test_a_prompt_follows_its_system_and_context_once(shown):
    row = {"prompt": "Q", "context": "C", "system": "S", "response": "A"}
    assert shown(row) == "S\n\nC\n\nQ[A<end>]"
    assert shown(row | {"prompt": "S C Q"}) == "S C Q[A<end>]"


def test_marks_on_a_reply_count_in_every_spelling(shown):
    keys = ["weight", "loss", "loss_scale", "loss_weight", "train", "training", "trainable"]
    keys += ["loss_mask", "step_loss_mask"]
    for no, yes in ((0, 1), (False, True), ("0", "1"), ("False", "true"), (0.0, 1.0)):
        marks = [({key: no}, {key: yes}) for key in keys] + [({"masked": yes}, {"masked": no})]
        rows = [chat("Q", {"content": "B"} | out, "Q", {"content": "A"} | on) for out, on in marks]
        assert shown(rows) == f"user: Q<end>assistant: B<end>{PLAIN}" * len(rows)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("<image>Q", "A", images=["a.png"]), "TRL"),
        ({"conversations": SHAREGPT, "image": "a.png"}, "TRL"),
        ({"question": "Q", "answer": "A", "video": "a.mp4"}, "TRL"),
        ({"question": "Q", "answer": "A", "audio_path": "a.wav"}, "TRL"),
        ({"instruction": "Q", "output": "A", "kto_tag": False}, '"kto_tag": false'),
        (READY | {"pixel_values": [[0.5]]}, "TRL"),
        (chat({"content": "Q", "images": ["a.png"]}, "A"), "TRL"),
        (chat({"content": [{"type": "image", "text": ""}]}, "A"), "TRL"),
        (chat({"content": [{"type": "image_url", "image_url": {"url": "u"}}]}, "A"), "TRL"),
        ({"question": "Q", "choices": ["a", "b"], "answer": 1}, '"choices" must be text'),
        (chat("Q", {"content": "A", "loss_scale": 2}), "must be 0 or 1"),
        (chat("Q", {"content": "A", "mask": 1}), "may mean either"),
        (chat("Q", {"content": "A", "train_detail": [{"train": False}]}), "only a part"),
        (chat("Q", {"content": [{"type": "text", "text": "A", "train": False}]}), "only a part"),
        ({"ask": "Q", "reply": "A"}, "It has: ask, reply.*--columns"),
    ],
)
def test_a_row_that_would_lose_something_is_refused(row, cause, read):
    with pytest.raises(overspill.ConfigError, match=f"line 1: .*{cause}"):
        read(row)


def test_values_that_datasets_stores_as_json_are_parsed(shown, scratch):
    datasets = pytest.importorskip("datasets")
    if not hasattr(datasets, "Json"):
        pytest.skip("needs datasets' Json")
    turn = {"role": datasets.Value("string"), "content": datasets.Json()}
    parts = chat({"content": [{"type": "text", "text": "Q"}]}, "A")
    for kind in (datasets.Json(), turn):
        features = datasets.Features(messages=datasets.List(kind))
        datasets.Dataset.from_list([parts], features).to_parquet(scratch / "b.parquet")
        assert shown((scratch / "b.parquet").read_bytes(), "", "a.parquet") == PLAIN


def test_images_are_seen_in_parquet_and_may_be_left_out(read, shown):
    content = as_parquet([chat("Q", "A", images=[]), chat("Q", "A", images=[{"bytes": b"PNG"}])])
    with pytest.raises(overspill.ConfigError, match=r"row 2: .*TRL"):
        read(content, "", "a.parquet")
    assert shown(content, "images=", "a.parquet") == PLAIN * 2


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ("prompt=Ask completion=reply", "Q[A<end>]"),
        ("question=ask answer=reply", PLAIN),
        ("question=ask answer=reply system=text", f"system: T<end>{PLAIN}"),
        ("answer=reply", PLAIN.replace("Q", "U")),
        ("question=reply answer=question", "user: A<end>assistant: [U<end>]"),
        ("text=ask", "[Q<end>]"),
        ("text=text", "[T<end>]"),
    ],
)
def test_the_chosen_columns_win_in_every_format(columns, expected, shown):
    row = {"ASK": "Q", "reply": "A", "text": "T", "question": "U", "output": "O"}
    for content, name in (
        (row, "a.json"),
        (as_csv([row]), "a.csv"),
        (as_parquet([row]), "a.parquet"),
    ):
        assert shown(content, columns, name) == expected, name


def test_a_mistake_in_the_chosen_columns_is_refused(read):
    for words in (["text"], ["promt=a"], ["text=a", "text=b"]):
        with pytest.raises(overspill.ConfigError, match="--columns cannot use"):
            Columns(words)
    with pytest.raises(overspill.ConfigError, match="has 'sytem'"):
        read(chat("Q", "A"), "system=sytem")


@pytest.mark.parametrize("opening", ["<s>", "<s><t>"])
def test_rendered_text_gets_no_second_bos(opening, shown, tokenizer):
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<t>"]})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{opening.replace('><', '> <')} $A", special_tokens=[("<s>", 257), ("<t>", 258)]
    )
    for start in ("", opening):
        assert shown({"text": f"{start}T"}) == f"[{opening}T<end>]"
        assert shown(f"{start}T", "", "a.txt") == f"[{opening}T<end>]"
        assert shown({"prompt": f"{start}Q", "completion": "A"}) == f"{opening}Q[A<end>]"


def test_the_end_token_follows_a_turn_that_no_single_token_ends(read, shown, tokenizer):
    tokenizer.chat_template = tokenizer.chat_template.replace("<end>", "<over>")
    assert shown(chat("Q", "A", "R")) == "user: Q<over>assistant: [A<over><end>]"
    assert read(chat("Q", "A")).summary.stops == [256]
    tokenizer.add_tokens(["<over>"])
    assert shown(chat("Q", "A")) == "user: Q<over>assistant: [A<over>]"
    assert read(chat("Q", "A")).summary.stops == [257]
    assert read({"text": "T"}).summary.stops == [256]
    assert read({"text": "user: Q<over>"}).summary.stops == [256, 257]
