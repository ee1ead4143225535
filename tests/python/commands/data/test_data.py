"""Training data as people save it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import math
import os
import tracemalloc
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from xopen import xopen

import overspill
from overspill._commands.data import account, batching, formats, json_stream, tokens
from overspill._commands.data.columns import Columns
from overspill._commands.data.layouts import IGNORED
from overspill._commands.data.sequences import Joined, Whole, sequences_of
from overspill._commands.data.sources import open_source
from training_data import (
    chat,
    chats,
    corpus_of,
    learned_text,
    stored,
    trained_tokenizer,
    write_rows,
)

TEXTS = ["Déjà vu,\nagain; NaN, Infinity.", 'A "second" one 🙂']
ROWS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
NUMPY_ROW = {"prompt": str(np.array(chat("x", "y", "z")["messages"])), "completion": "w"}
ENCODINGS = ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]


@pytest.fixture
def tokenizer(tiny):
    return transformers.AutoTokenizer.from_pretrained(tiny)


@pytest.fixture
def read(tokenizer, scratch):
    def corpus(name, content=None):
        path = scratch / name
        path.parent.mkdir(exist_ok=True)
        if isinstance(content, list):
            write_rows(path, content)
        elif content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return corpus_of(path, tokenizer, 257)

    return corpus


def as_csv(rows, **dialect):
    file = io.StringIO()
    writer = csv.DictWriter(file, list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def as_parquet(rows):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file.getvalue()


def test_every_form_of_the_data_gives_the_clean_files_tokens(read, tokenizer, scratch):
    clean = read("clean.jsonl", LINES)
    assert tokenizer.decode(stored(clean)) == "<end>".join([*TEXTS, ""])
    scored = [
        {"label": math.nan, "messages": math.nan, "id": n - math.inf, "hash": 1 << 70} | row
        for n, row in enumerate(ROWS)
    ]
    numbered = [{"id": n} | row for n, row in enumerate(ROWS)]
    with xopen(scratch / "packed.zst", "wt", threads=0) as file:
        file.write(LINES)
    forms = {
        "mes données.JSONL": [
            *(LINES.replace("\n", "\r\n\r\n").encode(encoding) for encoding in ENCODINGS),
            LINES.replace('"text"', '"Text "'),
            LINES.replace("\n", "\n\ufeff"),
            json.dumps(ROWS, indent=1),
            json.dumps(scored),
            "[\n" + LINES.replace("\n", ",\n") + "]\n\n",
            scored,
            "".join(json.dumps(row, indent=2) for row in ROWS),
            f"{json.dumps(ROWS[:1])}\n\ufeff{json.dumps(ROWS[1])}",
        ],
        "caf\udce9.json": [LINES],
        "a.jsonl.gz": [gzip.compress(LINES.encode("utf-16"))],
        "a.json.bz2": [bz2.compress(json.dumps(ROWS).encode())],
        "a.jsonl.zst": [(scratch / "packed.zst").read_bytes()],
        "a.csv.xz": [lzma.compress(as_csv(ROWS).encode())],
        "a.csv": [
            as_csv(numbered).encode("utf-8-sig"),
            "sep=;\n" + as_csv(numbered, delimiter=";") + ";;\n",
            "id, text\n" + "".join(f"1, {as_csv([row])[6:]}" for row in ROWS),
            as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
        ],
        "a.tsv": [as_csv(numbered, delimiter="\t").encode("utf-16")],
        "a.parquet": [as_parquet(numbered)],
        "a.parquet.gzip": [as_parquet(ROWS), gzip.compress(as_parquet(ROWS))],
    }
    for name, contents in forms.items():
        for content in contents:
            assert read(name, content).summary == clean.summary, (name, content)


def test_a_streamed_row_is_pythons_wherever_the_pieces_end(monkeypatch):
    text = (
        r'[{"a": "\ud83d\ude42\uD83D\uDE42\\ud83d\\\ud83d\u00e9 \ude42\ud83d\ud83d\ude42\ud83d\n",'
        r' "NaN": [-Infinity, NaN, Infinity], "\ud83d": "NNaN IInfinity \\\\\" \ud83d"}]'
    )
    for size in range(1, len(text) + 1):
        monkeypatch.setattr(json_stream, "_PIECE", size)
        file = io.StringIO(text)
        rows = json_stream.stream_rows(Path("a.json"), file, frozenset(), 1000)
        assert ascii([value for _, value, _ in rows]) == ascii(json.loads(text)), size


@pytest.mark.parametrize("value", ["A" * 3_000_000, ["A"] * 600_000], ids=["string", "list"])
def test_a_long_value_in_an_array_is_parsed_only_a_few_times(value, monkeypatch):
    parse, parsed = json_stream._DECODER.raw_decode, []
    monkeypatch.setattr(json_stream, "_PIECE", 1000)
    monkeypatch.setattr(
        json_stream._DECODER, "raw_decode", lambda t, at: parsed.append(len(t)) or parse(t, at)
    )
    text = json.dumps([{"text": value}])
    [(_, row, _)] = json_stream.stream_rows(Path("a.json"), io.StringIO(text), frozenset(), 1 << 26)
    assert row == {"text": value} and sum(parsed) < 3 * len(text)


def test_no_file_of_a_folder_is_passed_over_in_silence(read, scratch):
    read("folder/a.TXT", TEXTS[0].replace("\n", "\r\n").encode("utf-16"))
    read("folder/b/c.json.gz", gzip.compress(json.dumps(ROWS[1]).encode()))
    for name in ("README.md", "more.zip", ".hidden.jsonl"):
        (scratch / "folder" / name).write_text(LINES)
    (scratch / "folder/linked").symlink_to(scratch)
    corpus = read("folder")
    assert corpus.summary.fingerprint == read("clean.jsonl", LINES).summary.fingerprint
    (note,) = corpus.source.notes()
    assert all(name in note for name in ("README.md", "more.zip", ".hidden.jsonl", "linked"))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", LINES + '{"text": "cut', "line 3: the row is not JSON.*cut short"),
        ("a.jsonl", LINES + '{"text": x}\n' + LINES, "line 3: the row is not JSON"),
        ("a.json", json.dumps(ROWS, indent=1)[:-2], "line 7: the row is not JSON.*cut short"),
        ("a.json", "[" * 100_000 + "]" * 100_000, "line 1: .*nested too deeply"),
        ("a.jsonl", LINES + '\n{"prompt": "x"}', 'line 4: a row needs "text".*prompt'),
        ("a.jsonl", LINES.encode("latin-1", "replace"), "line 1: the text is not UTF-8"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: the text has half of a character"),
        ("a.json", '[{"text": "a \\ud83d b"}]', "line 1: the text has half of a character"),
        ("a.jsonl", [chat("x")], "line 1: no message has the role"),
        ("a.jsonl", [chat("x", "y"), chat("x", "y", label=False)], 'line 2: .*"label": false'),
        ("a.csv", "prompt,completion,label\nx,y,False", 'line 2: .*"label": false'),
        ("a.jsonl", [{"prompt": "x", "chosen": "y", "rejected": "z"}], "line 1: .*preferences"),
        ("a.jsonl", [chat("x", {"content": "y", "weight": 0.5})], "line 1: .*must be 0 or 1"),
        ("a.jsonl", [{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}], "line 1: .*not shift"),
        ("a.jsonl", [{"input_ids": [1, 2, 3], "labels": [1, 2]}], 'line 1: "labels" has 2'),
        ("a.jsonl", [{"input_ids": [1, 2.5]}], "line 1: .*whole numbers"),
        ("a.jsonl", [{"input_ids": [1, 257]}], "line 1: the row has token 257"),
        ("a.json", '{"text": {"0": "x"}}', 'line 1: .*orient="records"'),
        ("a.csv", as_csv([NUMPY_ROW]), "line 2: .*no commas"),
        ("a.csv", "text\nfine\none, two\n", "line 3: the row has 2 cells"),
        ("a.csv", 'text\n"open\n', "line 2: the row is not CSV"),
        ("a.csv", "ask,reply\nName a word.,text\nx,y\n", "has no header.*--columns"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-12], "Copy or download it again"),
        ("a.jsonl.xz", b"nonsense" * 9, "Copy or download it again"),
        ("a.parquet", as_parquet(ROWS)[:-20], "as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 45 else "",
)
def test_bad_data_is_refused_with_file_line_and_cause(name, content, cause, read):
    with pytest.raises(overspill.ConfigError, match=rf"{name}'.*{cause}"):
        read(name, content)


def test_the_limit_on_a_row_holds_in_every_format(read, monkeypatch):
    monkeypatch.setattr(formats, "LONGEST_ROW", 100_000)
    for size in (90_000, 170_000):
        rows = [*ROWS, {"text": "x" * size}]
        forms = {"jsonl": rows, "json": json.dumps(rows), "csv": as_csv(rows)}
        for suffix, content in (forms | {"parquet": as_parquet(rows)}).items():
            if size < 100_000:
                assert read(f"a.{suffix}", content).summary.rows == 3
                continue
            with pytest.raises(overspill.ConfigError, match="over 64 M characters"):
                read(f"a.{suffix}", content)


def test_every_layout_of_a_chat_gives_the_same_tokens(read, tokenizer):
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hi")]
    turns += [("User", "Bye?\n\nNow."), ("Assistant", "Bye!")]
    messages = [{"role": role, "content": content} for role, content in turns]
    clean = read("a.jsonl", [{"messages": messages}])
    assert learned_text(clean, tokenizer) == "Hi<end>Bye!<end>"
    speakers = ["human", "gpt"] * 2
    shared = [{"from": who, "value": m["content"]} for who, m in zip(speakers, messages[1:])]  # noqa: B905
    alpaca = {"instruction": "Bye?", "input": "Now.", "output": "Bye!", "history": [["Hi", "Hi"]]}
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    for name, content in [
        ("a.jsonl", [{"conversations": shared, "system": "Be brief."}]),
        ("a.jsonl", [alpaca | {"system": "Be brief."}]),
        ("a.jsonl", [{"messages": parts}]),
        ("a.csv", as_csv([{"messages": json.dumps(messages)}])),
        ("a.csv", as_csv([{"messages": messages}])),
        ("a.parquet", as_parquet([{"messages": messages}])),
    ]:
        assert read(name, content).summary.fingerprint == clean.summary.fingerprint, content
    split = [{"prompt": messages[:4], "completion": messages[4:]}]
    for corpus in (read("a.jsonl", split), read("a.csv", as_csv(split))):
        assert learned_text(corpus, tokenizer) == "Bye!<end>"


def test_empty_cells_do_not_choose_the_layout(read):
    rows = [{"instruction": "a", "output": "b"}, {"prompt": "c", "completion": "d"}]
    empty = dict.fromkeys([*rows[0], *rows[1]], "")
    mixed = read("a.csv", as_csv([empty | row for row in rows]))
    assert mixed.summary == read("a.jsonl", rows).summary


def test_a_tokenizer_without_its_vocabulary_is_refused(scratch):
    for kind in ("Llama", "Qwen2", "Gemma"):
        config = {"tokenizer_class": f"{kind}Tokenizer"}
        (scratch / "tokenizer_config.json").write_text(json.dumps(config))
        with pytest.raises(overspill.ConfigError, match="no vocabulary"):
            tokens.open_tokenizer(str(scratch), optional=False)


def test_a_tools_records_are_not_taken_for_parts_of_text(read, tokenizer):
    result = {"role": "tool", "content": [{"url": "u", "text": "t"}]}
    said = tokenizer.decode(stored(read("a.jsonl", [chat("a", "b", result)])) % (1 << 31))
    assert said.endswith('tool: [{"url": "u", "text": "t"}]<end>')


def test_a_completion_and_ready_labels_say_what_is_learned(read, tokenizer):
    plain = read("a.csv", "prompt,completion\n2+2=,4\n")
    assert learned_text(plain, tokenizer) == "4<end>"
    ids = tokenizer("2+2=4<end><end>")["input_ids"]
    for row in (
        {"labels": [IGNORED] * 4 + ids[4:]},
        {"completion_mask": [0] * 4 + [1] * 3},
    ):
        ready = read("a.jsonl", [row | {"input_ids": ids, "attention_mask": [1] * 6 + [0]}])
        assert ready.summary.fingerprint == plain.summary.fingerprint


def test_parquet_does_not_give_a_call_the_arguments_of_others(read, tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% for c in m.tool_calls %}"
        "{{ c.function | tojson }}{% endfor %}<end>{% endfor %}"
    )
    calls = [{"function": {"name": "f", "arguments": {key: 1}}} for key in "ab"]
    rows = [chat("?", {"content": "", "tool_calls": [call]}) for call in calls]
    said = learned_text(read("a.parquet", as_parquet(rows)), tokenizer)
    assert said == "".join(f" {json.dumps(call['function'])}<end>" for call in calls)


@pytest.fixture
def hub(scratch, monkeypatch):
    """Stands in for the hub with local files. Gives the files by split, and what was asked for."""
    datasets = pytest.importorskip("datasets")
    load, files, asked = datasets.load_dataset, {}, []

    def load_local(name, subset, **options):
        asked.append((name, subset))
        paths = {split: list(map(str, each)) for split, each in files.items()}
        return load("json", data_files=paths, cache_dir=scratch / "cache", **options)

    monkeypatch.setattr(datasets, "load_dataset", load_local)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(scratch)
    return files, asked


def hub_rows(name, splits=(), **options):
    return [row.value for row in open_source(Path(name), splits, **options).rows(Path(), Columns())]


def test_a_data_set_on_the_hub_is_read_by_its_name(hub, read, tokenizer, scratch):
    files, asked = hub
    for split, rows in {"train": ROWS, "test": ROWS[:1]}.items():
        files[split] = [write_rows(scratch / f"{split}.jsonl", rows)]
    assert corpus_of(Path("notes"), tokenizer).summary == read("a.jsonl", LINES).summary
    for name, splits in (("org/notes:en@train[:1]", ()), ("org/notes:en", ("validation", "test"))):
        assert hub_rows(name, splits) == ROWS[:1]
    assert asked == [("notes", None), ("org/notes", "en"), ("org/notes", "en")]
    with pytest.raises(overspill.ConfigError, match="has the splits train, test"):
        open_source(Path("org/notes"), ("validation",))
    with pytest.raises(overspill.ConfigError, match="only the splits train, test"):
        hub_rows("org/notes@dev[:1]")


def test_a_slice_has_the_rows_that_datasets_gives_it(hub, scratch):
    rows = [{"text": str(n)} for n in range(150)]
    hub[0]["train"] = [write_rows(scratch / f"{n}.jsonl", rows[n : n + 75]) for n in (0, 75)]
    for spec in ("[60:130]", "[140:]", "[:999]", "[-7:]", "[10%:20%]", "[:2]+train[70:-70]"):
        downloaded = hub_rows(f"notes@train{spec}", release="0.2.0")
        assert hub_rows(f"notes@train{spec}") == downloaded != [], spec


def test_a_slice_reads_no_later_file_and_is_kept(hub, read, tokenizer, scratch):
    files, asked = hub
    (broken := scratch / "broken.jsonl").write_text("{")
    rows = [chat("a", {"content": "b", "weight": 0}, "c", "d"), *chats(99)]
    files |= {"train": [write_rows(scratch / "first.jsonl", rows), broken], "test": [broken]}
    expected = read("a.jsonl", rows[:10]).summary
    for today, requests in (("2026-01-02", 1), ("2026-01-02", 1), ("2026-01-03", 2)):
        assert corpus_of(Path("notes@train[:10]"), tokenizer, today=today).summary == expected
        assert len(asked) == requests


@pytest.mark.parametrize("name", ["tokens", "rows", "summary.json", "checksum"])
def test_kept_tokens_with_a_changed_bit_are_made_again(name, read):
    file = read("a.jsonl", chats(3)).folder / name
    whole = file.read_bytes()
    at = whole.index(b'"learned": ') + 11 if name == "summary.json" else 8
    file.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    assert not read("a.jsonl").was_kept and file.read_bytes() == whole


def test_tokens_are_kept_until_the_data_or_the_tokenizer_changes(read, tokenizer, scratch):
    assert not read("a.jsonl", chats(3)).was_kept
    kept = read("a.jsonl")
    assert kept.was_kept
    os.truncate(kept.folder / "tokens", 8)
    assert not read("a.jsonl").was_kept
    tokenizer.chat_template = tokenizer.chat_template.replace(": ", ":: ")
    assert not read("a.jsonl").was_kept
    before = (path := scratch / "a.jsonl").stat()
    path.write_text(path.read_text().replace("Yes", "Nay"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "Nay" in learned_text(read("a.jsonl"), tokenizer)


def test_workers_give_the_same_tokens_and_the_place_of_an_error(read, monkeypatch):
    alone = read("a.jsonl", chats(40)).summary
    monkeypatch.setattr(batching, "_BATCH_CHARACTERS", 500)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    assert read("b.jsonl", chats(40)).summary == alone
    with pytest.raises(overspill.ConfigError, match="line 31: a row needs"):
        read("c.jsonl", [*chats(30), {}, *chats(30)])


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_long_row_in_windows_has_the_tokens_of_the_whole(kind, scratch, monkeypatch):
    text = topics["with"] + "-" * 3000 + " é🙂" * 400 + " " * 900 + topics["try"]
    tokenizer = trained_tokenizer(topics["with"] + " é🙂 --------" * 99, kind)
    rows = [{"text": text}, {"prompt": text, "completion": text}]
    whole = stored(corpus_of(write_rows(scratch / "a.jsonl", rows), tokenizer))
    expected = [*tokenizer(text)["input_ids"], 2]
    assert whole[: len(expected)].tolist() == expected
    monkeypatch.setattr(tokens, "_WINDOW", 700)
    monkeypatch.setattr(tokens, "_MARGIN", 100)
    seen, call = [], tokens.Encoder._call
    monkeypatch.setattr(
        tokens.Encoder, "_call", lambda self, t, **k: seen.append(len(t)) or call(self, t, **k)
    )
    assert np.array_equal(
        stored(corpus_of(write_rows(scratch / "b.jsonl", rows), tokenizer)), whole
    )
    assert max(seen) <= 1400


@pytest.mark.parametrize("kind", ["bytes", "spaces"])
def test_a_chat_has_the_same_mask_in_windows_and_in_a_batch(kind, scratch, monkeypatch):
    tokenizer = trained_tokenizer(topics["with"] + " é🙂" * 99, kind)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content }}</s>{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    said = [f"{topics['with'][n : 40 * n]}🙃 é🙂" for n in range(1, 25)]
    turns = [{"role": ("user", "assistant")[n % 2], "content": s} for n, s in enumerate(said)]
    rows = [{"messages": turns[n : n + 4]} for n in range(0, 24, 4)]
    together = stored(corpus_of(write_rows(scratch / "a.jsonl", rows), tokenizer))
    assert 0.4 < np.mean(together < tokens.NOT_LEARNED) < 0.7
    monkeypatch.setattr(tokens, "_WINDOW", 700)
    monkeypatch.setattr(tokens, "_MARGIN", 100)
    apart = stored(corpus_of(write_rows(scratch / "b.jsonl", rows), tokenizer))
    assert np.array_equal(apart, together)


def test_ten_times_the_data_needs_no_more_memory(read, scratch, monkeypatch):
    monkeypatch.setattr(batching, "_BATCH_CHARACTERS", 4000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    peaks = []
    for rows in (150, 1500):
        (scratch / "rows.json").write_text(json.dumps([{"text": "word " * 200}] * rows))
        tracemalloc.start()
        assert read("rows.json").summary.tokens == 1001 * rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def rows_in(batch, tokenizer):
    """Each row's text, and that of its targets."""
    for number, (inputs, targets) in enumerate(zip(batch.inputs, batch.targets, strict=True)):
        length = len(inputs) if batch.real is None else int(batch.real[number].sum())
        starts = [0] if batch.positions is None else np.flatnonzero(batch.positions[number] == 0)
        for start, end in zip(starts, [*starts[1:], length], strict=True):
            wanted = targets[start:end]
            yield tokenizer.decode(inputs[start:end]), tokenizer.decode(wanted[wanted != IGNORED])


@pytest.mark.parametrize("flat", [False, True])
def test_packing_keeps_each_row_whole_and_counts_the_rest(flat, read, tokenizer):
    rows = [chat("a" * (n % 30), f"<{n}>") for n in range(200)]
    rows += [chat("b", "c" * 200), chat("d" * 200, "e"), chat("f", {"content": "g", "weight": 0})]
    data = sequences_of(read("a.jsonl", rows), 128, "auto")
    data.pack(0, flat=flat)
    batch = data.batch(range(data.count))
    expected = [
        (f"user: {'a' * (n % 30)}<end>assistant: <{n}><end>", f"<{n}><end>") for n in range(200)
    ]
    expected.append((f"user: b<end>assistant: {'c' * 109}", "c" * 109))
    assert sorted(rows_in(batch, tokenizer)) == sorted(expected)
    assert (data.cut, data.left_out) == (1, 2)
    assert (data.tokens, data.learned) == (batch.tokens, batch.learned)
    assert data.tokens / 128 <= data.count < 1.06 * data.tokens / 128
    assert len(batch.inputs) == (1 if flat else data.count)
    said = "\n".join(account.describe("It", data, tokenizer))
    assert "203 rows of messages" in said and "--seq-len: 1 row." in said and ": 2 rows." in said


def test_text_beside_chats_is_split_and_not_cut(read, tokenizer):
    assert isinstance(sequences_of(read("mix/a.jsonl", [{"text": "x" * 99}]), 32, "auto"), Joined)
    read("mix/b.txt", "y" * 70_000 + "\n" + "y" * 70_000)
    read("mix/c.jsonl", [chat("a", "b")])
    for packing, cut, xs in (("auto", 0, 98), ("whole", 1, 31)):
        data = sequences_of(read("mix"), 32, packing)
        batch = data.batch(range(data.count))
        learned = tokenizer.decode(batch.targets[batch.targets != IGNORED])
        assert isinstance(data, Whole) and data.learned == batch.learned
        assert (data.cut, learned.count("x"), learned.count("y")) == (cut, xs, 139_999)


def test_the_example_marks_what_is_learned_and_stays_text(read, tokenizer):
    data = sequences_of(read("a.jsonl", [chat("\x1b[2J?", "No.\n")]), 99, "auto")
    assert account.example(data, tokenizer).endswith(
        r"user: \x1b[2J?<end>assistant: [[No.\n<end>]]"
    )
