"""Held-out text that was trained on is not scored."""

import numpy as np
import pytest
from corpora import BPE, contents, documents, json_lines, saved

from pe_research.errors import UsageError
from pe_research.tasks.text import leaks, splitting


def lines(count, size, seed=0, alphabet="abcdefghijklmnopqrstuvwxyz     "):
    """Random, so that no two have a passage in common."""
    letters = np.random.default_rng(seed).choice(list(alphabet), (count, size - 2))
    return [f"<{''.join(row)}>" for row in letters]


SEEN, FRESH, OTHER = lines(60, 150), lines(200, 150, 1), lines(5, 150, 2)


@pytest.fixture
def scored(text_of):
    """The test documents that are left, and `left_out`."""

    def make(train, test, **options):
        parts = {"train": train, "val": OTHER, "test": test}
        task = text_of({f"{s}.jsonl": json_lines(texts) for s, texts in parts.items()}, **options)
        assert sorted(documents(task, "train")) == sorted(train)
        return documents(task, "test"), task.left_out

    return make


@pytest.mark.parametrize("chunk", [7, 100, 2**18])
def test_exactly_the_passages_that_were_trained_on_are_left_out(scored, monkeypatch, chunk):
    monkeypatch.setattr(leaks, "_CHUNK", chunk)
    monkeypatch.setattr(splitting, "_PIECE", chunk)
    mixed = "".join([SEEN[0], FRESH[0], SEEN[1], SEEN[2], FRESH[1], SEEN[3]])
    assert scored(SEEN[:4], [mixed]) == ([FRESH[0] + FRESH[1]], 600)


def test_layout_and_letter_case_do_not_hide_a_copy(scored):
    copy = SEEN[0].upper().replace(" ", "\n  ")
    assert scored(SEEN, [copy, FRESH[0]]) == ([FRESH[0]], len(copy))


@pytest.mark.parametrize("alphabet", ["abcdefgh", "абвгдежз", "天地玄黄宇宙洪荒"])
def test_a_short_document_that_differs_by_a_suffix_goes_whole(scored, alphabet):
    *seen, fresh = lines(9, 55, alphabet=alphabet)
    copies = [f"{text} #1" for text in seen]
    assert scored(seen, [*copies, fresh]) == ([fresh], len("".join(copies).encode()))


def test_stock_phrases_and_rare_quotations_stay(scored):
    phrase, quotation = SEEN[0][:50], SEEN[1][:110]
    book = "".join(phrase + line for line in FRESH) + quotation
    assert scored(SEEN, [book]) == ([book], 0)
    assert scored(SEEN, [SEEN[2] + FRESH[0] + book]) == ([FRESH[0] + book], 150)
    assert scored(SEEN, [FRESH[0] + quotation]) == ([FRESH[0]], 110)


def test_new_text_of_few_symbols_stays(text_of):
    counting, ruled = "\n".join(map(str, range(9999))), f"\n{'-' * 200}\n".join(FRESH)
    for text in (counting, ruled, *lines(1, 50_000, alphabet="()")):
        assert text_of("a.txt", text).left_out == 0


def test_the_count_is_in_tokens(scored, tmp_path):
    copy = " th".join(SEEN[0].replace("t", "").split())
    _, left_out = scored([copy + "."], [copy, FRESH[0]], tokenizer=saved(tmp_path, BPE))
    assert left_out == len(copy) - 2 * copy.count(" th")


def test_lines_that_repeat_in_one_file_are_in_neither_held_out_stream(text_of):
    text = "\n".join(f"{SEEN[n % 60]}\n{line}" for n, line in enumerate(FRESH))
    task = text_of("a.txt", text)
    train, validation, test = contents(task)[1]
    assert bytes(train) == text.encode()[: len(train)]
    assert task.left_out == len(text) - len(train + validation + test)
    for stream in (validation, test):
        assert not any(line[10:50].encode() in bytes(stream) for line in SEEN)
        # By chance, a passage may also match the first letters beside it.
        assert sum(line[4:-4].encode() in bytes(stream) for line in FRESH) == 10


BOOK = "\n".join(SEEN)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": BOOK * 3}, "all the test text.*set document_separator"),
        ({"train.txt": BOOK, "valid.txt": BOOK[999:3000]}, "remove the validation files"),
        ({"train.txt": BOOK, "valid.txt": BOOK[-900:]}, "also occurs in its training or test"),
    ],
)
def test_a_corpus_with_nothing_left_to_score_is_refused(text_of, files, message):
    with pytest.raises(UsageError, match=f"Nothing is left to score.*{message}"):
        text_of(files).tokens("test")
