"""`text(tfds=...)` and `text(tokenizer=...)`."""

import dataclasses
import functools
import hashlib
import http.server
import json
import sys
import threading
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers
from corpora import (
    BPE,
    SENTENCEPIECE,
    STREAMS,
    bpe,
    contents,
    documents,
    json_lines,
    prose,
    saved,
    tokenizer,
)
from pictures import write

from pe_research.errors import UsageError
from pe_research.identity import probe, subjects
from pe_research.sweep.expansion import expand
from pe_research.tasks import TextTask
from pe_research.tasks.text import sources, splitting
from pe_research.tasks.text.text import Text
from tests.support.tiny import TINY

PLAY = prose(400)
MANY = [prose(10, seed) for seed in range(100)]
WHOLE_MARKS = BPE | {"model": bpe(BPE["model"]["vocab"], [["ã", "Ģ"], ["ãĢ", "Ĥ"], ["Ø", "Ł"]])}
WHOLE_MARKS["added_tokens"] = []
PUBLISHED = sources._URL, sources._SHA256


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every download goes here, and every cache is new."""
    import huggingface_hub as hub

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.asked.append(self.path)

    def from_hub(name, file, revision):
        server.asked.append(name)
        return str((server.folder / name / file).resolve(strict=True))

    folder = write(tmp_path / "served", {"input.txt": PLAY.encode()})
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.asked, server.folder = [], Path(folder)
        url = f"http://127.0.0.1:{server.server_port}/input.txt"
        monkeypatch.setattr(sources, "_URL", url)
        monkeypatch.setattr(sources, "_SHA256", hashlib.sha256(PLAY.encode()).hexdigest())
        monkeypatch.setattr(hub, "hf_hub_download", from_hub)
        monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *_, **__: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def prepare(home, name, splits, field="text"):
    import tensorflow_datasets as tfds

    folder = home / name / "1.0.0"
    folder.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), __name__)
    features = {field: tfds.features.Text(), "label": tfds.features.ClassLabel(num_classes=2)}
    info = tfds.core.DatasetInfo(builder=identity, features=tfds.features.FeaturesDict(features))
    writer = tfds.core.SequentialWriter(info, 30, file_format="array_record")
    writer.initialize_splits(list(splits))
    writer.add_examples({s: [{field: t, "label": 0} for t in texts] for s, texts in splits.items()})
    writer.close_all()


def test_tiny_shakespeare_is_downloaded_once_and_split_as_tfds_splits_it(server, tmp_path):
    train, rest = PLAY[: int(len(PLAY) * 0.9)], PLAY[int(len(PLAY) * 0.9) :]
    splits = {"train": [train], "validation": [rest[: len(rest) // 2]]}
    prepare(tmp_path / "mine", "tiny_shakespeare", splits | {"test": [rest[len(rest) // 2 :]]})
    prepared = Text(tfds="tiny_shakespeare", path=str(tmp_path / "mine"))
    assert contents(Text(tfds="tiny_shakespeare")) == contents(prepared)
    assert Text(tfds="tiny_shakespeare", tokenizer=saved(tmp_path, BPE)).fingerprint
    assert server.asked == ["/input.txt"] and "tensorflow" not in sys.modules


def test_its_address_and_checksum_are_those_that_tfds_records():
    import tensorflow_datasets as tfds

    table = Path(tfds.__file__).parent / "datasets/tiny_shakespeare/checksums.tsv"
    url, _, checksum, _ = table.read_text().split()
    assert (url, checksum) == PUBLISHED


@pytest.mark.parametrize("message", ["wrong checksum", "HTTP 404"])
def test_a_bad_download_is_refused_and_tried_again(server, message):
    file = server.folder / "input.txt"
    file.unlink() if "404" in message else file.write_bytes(b"other")
    with pytest.raises(UsageError, match=f"{message}.*path='input.txt'"):
        Text(tfds="tiny_shakespeare").tokens("train")
    file.write_bytes(PLAY.encode())
    assert PLAY.endswith(*documents(Text(tfds="tiny_shakespeare"), "test"))


def test_a_prepared_set_keeps_its_splits(tmp_path):
    splits = {"train": MANY[:80], "test": MANY[80:95], "unsupervised": MANY[95:]}
    prepare(tmp_path / "tfds", "news", splits, "body")
    task = Text(tfds="news", field="body")
    files = {f"{s}.jsonl": json_lines(splits[s]).encode() for s in ("train", "test")}
    assert contents(task) == contents(Text(path=write(tmp_path / "files", files)))
    assert set(documents(task, "test")) == set(MANY[80:95])
    assert "Skipped: the split unsupervised." in task.note
    for options, message in [
        ({"tfds": "news"}, r"no text called 'text'.*\['body'\]"),
        ({"tfds": "news", "field": "body", "test_share": 0.2}, "Remove test_share"),
        ({"tfds": "pg19"}, "(?s)not prepared.*Only tiny_shakespeare.*download_and_prepare"),
        ({"tfds": "tiny_shakespeare", "field": "body"}, "Remove field"),
    ]:
        with pytest.raises(UsageError, match=message):
            Text(**options).tokens("train")


@pytest.fixture
def corpus(tmp_path):
    return write(tmp_path / "corpus", {"a.jsonl": json_lines([*MANY, "a <end> b"]).encode()})


@pytest.mark.parametrize(("parts", "extra"), [(BPE, 0), (SENTENCEPIECE, 1)], ids=["bpe", "spm"])
def test_a_tokenizer_is_scored_on_the_same_text_and_bytes(corpus, tmp_path, parts, extra):
    task, plain = Text(path=corpus, tokenizer=saved(tmp_path, parts)), Text(path=corpus)
    assert task.boundary == len(parts["model"]["vocab"]) + 2
    for stream in STREAMS:
        tokens, size = task.tokens(stream), len(plain.tokens(stream))
        assert documents(task, stream) == documents(plain, stream)
        # A stream's first document may get a space, with no boundary to make up for it.
        assert len(tokens) < size == task.token_bytes[tokens].sum() - extra
        assert task.boundary - 2 not in tokens and task.boundary - 1 in tokens
    ends = {task.decode([token]) for token in task.ends_sentence.nonzero()[0]}
    assert ends - {"t."} == set(".!?\n")


SENTENCES = [
    *["天下太平。", "あります\uff1f", "यह घर है।", "هل هذا بيت؟", "یہ گھر ہے\u06d4"],
    *["տուն է\u0589", "ቤት ነው።", "It is.", "Ɖあもᤤ!"],  # The last has bytes of the others' marks.
]


@pytest.mark.parametrize("parts", [None, BPE, SENTENCEPIECE, WHOLE_MARKS])
def test_sentences_end_in_any_script(tmp_path, parts):
    task = Text(tokenizer=saved(tmp_path, parts) if parts else "")
    tokens = task.encode("".join(SENTENCES))
    tags = task.tags_of(jnp.array([task.input_vocab, *tokens]))["separator"][1:]
    ends = np.flatnonzero(np.asarray(tags) == tokens) + 1
    assert [task.decode(part) for part in np.split(tokens, ends)[:-1]] == SENTENCES


class AsciiMarksOnly(Text):
    sentence_ends = TextTask.sentence_ends


def test_sentence_marks_change_no_id_and_only_the_probes_of_methods_that_use_them(text_of):
    task = text_of("a.jsonl", json_lines(f"第{n}。" for n in range(99)))
    assert task.fingerprint == "c0b473c1e5623319"  # As in workdirs from before 。 was tagged.
    for encoding, uses_them in {"rope": False, "bipe": True}.items():
        changes = {"task": task.spec, "encoding": encoding, "model.kind": "decoder"}
        sweep = expand(TINY, changes | {"eval.tokens": 18})
        now = sweep.runs[0].recipe()
        before = dataclasses.replace(now, task=AsciiMarksOnly(path=task.path))
        tests = subjects.tests_for(now, sweep.evaluation)
        assert (probe.Prober(now, tests).data() != probe.Prober(before, tests).data()) == uses_them


def test_pieces_and_a_tokenizers_own_settings_change_no_token(server, tmp_path, monkeypatch):
    path = str(server.folder / "input.txt")
    task = Text(path=path, tokenizer=saved(tmp_path, BPE))
    expected = contents(task)
    own = tokenizers.Tokenizer.from_file(task.tokenizer)
    assert own.compile().encode(*documents(task, "train")).ids == expected[1][0]

    own.truncation, own.padding = tokenizers.Truncation(4), tokenizers.Padding(length=999)
    busy = json.loads(own.to_str())
    single = [{"ids": [260], "type_id": 0}, {"seq": "A", "type_id": 0}]
    pair = [*single, {"seq": "B", "type_id": 1}]
    busy["post_processor"] = {"type": "TemplateProcessing", "single": single, "pair": pair}
    busy["model"]["dropout"] = 0.5
    monkeypatch.setattr(splitting, "_PIECE", 64)
    assert contents(Text(path=path, tokenizer=saved(tmp_path, busy, "busy.json"))) == expected


def test_a_tokenizer_is_a_file_a_folder_or_a_name_and_is_in_the_fingerprint(corpus, server):
    file = saved(server.folder / "someone/tiny", BPE)
    names = [file, str(Path(file).parent), "someone/tiny"]
    (same,) = {Text(path=corpus, tokenizer=name).fingerprint for name in names}
    assert set(server.asked) == {"someone/tiny"}
    renamed = json.loads(json.dumps(BPE).replace("<end>", "<eos>"))
    saved(Path(file).parent, renamed)
    assert Text(path=corpus, tokenizer=file).fingerprint not in (
        same,
        Text(path=corpus).fingerprint,
    )


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        (BPE | {"normalizer": {"type": "Lowercase"}}, "false bits per byte: 'No.* as 'no"),
        (tokenizer(bpe("a?", [], unk_token="?"), "<end>"), "false bits per byte"),
        ({"model_max_length": 512}, "tokenizer.json is not a tokenizer"),
    ],
)
def test_a_tokenizer_that_is_lossy_or_broken_is_refused(corpus, tmp_path, parts, message):
    with pytest.raises(UsageError, match=message):
        Text(path=corpus, tokenizer=saved(tmp_path, parts)).tokens("train")


def test_a_missing_tokenizer_is_explained(corpus, server, monkeypatch):
    for name, message in [
        ("gone.json", "no file"),
        (corpus, "no file"),
        ("no/such", "Hub did not"),
    ]:
        with pytest.raises(UsageError, match=message):
            Text(path=corpus, tokenizer=name).tokens("train")
    assert server.asked == ["no/such"]
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(UsageError, match=r"pip install 'tokenizers"):
        Text(path=corpus, tokenizer="no/such").tokens("train")
