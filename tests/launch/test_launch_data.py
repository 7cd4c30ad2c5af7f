"""What workers must find beside the snapshot: data, and a TPU host's compiled programs."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import shipping
from launching import awkward_sweep, probe_fork, records, write
from needed_data import not_shipped

from pe_research.errors import UsageError
from pe_research.tasks import parse_task

SHIPPED = ["small/a.txt", "mixed/a.txt", "tokenizer.json"]


def missing(task, fork):
    return not_shipped([SimpleNamespace(program="", task=task)], fork, SHIPPED)


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("reverse_string", {}),
        ("text(path='./small/', tokenizer='tokenizer.json')", {}),
        ("text(path='small/a.txt', tokenizer='openai-community/gpt2')", {}),
        ("text(path='small', tokenizer='hf:EleutherAI/pythia-70m')", {}),
        ("text(path='mixed')", {"mixed": False}),
        ("text(path='~/mixed', tokenizer='hf:model')", {"~/mixed": True, "model": False}),
        ("picture(path='../fork/small/a.txt')", {"../fork/small/a.txt": False}),
        ("images(tfds='fashion_mnist')", {}),
        ("images(tfds='imagenet2012')", {"the TFDS set imagenet2012": True}),
        ("images(tfds='imagenet2012', path='~/model')", {"~/model": True}),
    ],
)
def test_what_the_snapshot_lacks(tmp_path, monkeypatch, spec, expected):
    fork = tmp_path / "fork"
    write(fork, dict.fromkeys([*SHIPPED, "mixed/ignored.txt", "model/config.json"], ""))
    monkeypatch.chdir(fork)
    monkeypatch.setenv("HOME", str(fork))
    assert missing(parse_task(spec), fork) == expected


def test_a_namesake_in_the_snapshot_is_not_the_file_that_a_plugin_reads(tmp_path, monkeypatch):
    write(tmp_path, {"tokenizer.json": "", "fork/tokenizer.json": ""})
    monkeypatch.chdir(tmp_path)
    task = SimpleNamespace(data_files=["tokenizer.json"])
    assert missing(task, tmp_path / "fork") == {"tokenizer.json": False}


def test_every_launcher_refuses_a_relative_path_that_git_ignores(tmp_path, monkeypatch):
    fork = probe_fork(tmp_path, monkeypatch)
    write(fork, dict.fromkeys(["out/corpus.txt", "corpus.txt"], " ".join(map(str, range(2000)))))
    monkeypatch.chdir(fork)
    sweep = [*awkward_sweep(tmp_path, tmp_path / "w"), "--config.model.kind=decoder"]
    assert not shipping.prepare([*sweep, "--config.task=text(path='corpus.txt')"]).outside
    with pytest.raises(UsageError, match=r"lacks out/corpus\.txt\. Give an absolute path"):
        shipping.prepare([*sweep, "--config.task=text(path='out/corpus.txt')"])


COMPILE = """
import jax
from pe_research.workers.compile_cache import use_compile_cache

jax.monitoring.register_event_listener(lambda event, **_: print(event))
use_compile_cache()
assert jax.jit(lambda x: x + 1)(1) == 2
"""


@pytest.mark.slow
def test_a_new_host_takes_compiled_programs_from_the_bucket(launch, gcs, tmp_path, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    assert launch()[0] == 0
    host = (
        os.environ | records(tmp_path)["0-0"]["env"] | {"PYTHONPATH": str(shipping.LAUNCH.parent)}
    )
    hits = []
    for disk in ("first", "second"):
        environment = host | {"XDG_CACHE_HOME": str(tmp_path / disk)}
        events = subprocess.check_output(
            [sys.executable, "-c", COMPILE], env=environment, text=True
        )
        hits.append("cache_hits" in events)
    assert hits == [False, True]
    assert any("/tpu/compiled/0/jit_" in name for name in gcs.objects)
