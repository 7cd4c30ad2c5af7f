"""`doctor`'s report holds no secret and no name, even from inside an error's message."""

import pytest

from pe_research.cli import main
from pe_research.doctor import attention, capacity, methods
from pe_research.doctor.findings import Check
from pe_research.doctor.privacy import censored


@pytest.fixture(autouse=True)
def _someone(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "babbage.example.org")
    monkeypatch.setattr("getpass.getuser", lambda: "ada")
    monkeypatch.setenv("HOME", "/Users/Augusta Byron King")
    monkeypatch.setenv("WANDB_API_KEY", "swordfish")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("Ada's job on babbage failed", "<hidden> job on <hidden> failed"),
        ("cannot read /Users/Augusta Byron King/x.", "cannot read <hidden>."),
        ("swordfish was refused", "<hidden> was refused"),
        ("Bucket engines does not exist", "Bucket <hidden> does not exist"),
        ("Authorization: Bearer opensesame", "Authorization: <hidden>"),
        ("bad password: opensesame", "bad <hidden>"),
        ("no user named 'grace hopper' here", "no user named <hidden> here"),
        ("got ya29.a0AfH6 hf_abcDEF QWERTY7EXAMPLE aBcDeFgH", "got <hidden>"),
        ("sa@example.org lacks storage.objects.get", "<hidden> lacks storage.objects.get"),
        ("403 from https://u:p@proxy/b?key=1, in my-project", "403 from <hidden> in <hidden>"),
        ("no route to 10.0.0.7 fe80::1 123456789012", "no route to <hidden>"),
        ("user alice lacks project acme.", "user <hidden> lacks project <hidden>."),
        ("Could not resolve host buildbox", "Could not resolve host <hidden>"),
        ("its password is opensesame", "its <hidden>"),
        (r"in C:\Users\grace", "in <hidden>"),
    ],
)
def test_what_may_be_private_is_hidden(message, shown):
    assert censored(message, "gs://engines/out") == shown


@pytest.mark.parametrize(
    "message",
    [
        "JAX_PLATFORMS is 'cuda,cpu'. Install the `cuda` extra, or set JAX_PLATFORMS=cpu.",
        "false --xla_gpu_deterministic_ops=true",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 15.75GiB.",
        "cuDNN 9.1.0 is not used for queries (64, 2, 2, 32): its error is 3.5%",
    ],
)
def test_a_cause_and_a_remedy_stay_readable(message):
    assert censored(message) == message


def test_a_long_message_keeps_its_ends():
    shown = censored(f"Cause {'and more ' * 500} remedy")
    assert len(shown.split()) == 101 and shown.startswith("Cause") and shown.endswith("remedy")


def test_the_command_prints_nothing_private(tmp_path, monkeypatch, capsys):
    def fail():
        raise RuntimeError(f"ada@babbage: cannot open {tmp_path} with swordfish")

    monkeypatch.setattr(methods, "checks", lambda: [Check("planted", fail, "Try again.")])
    monkeypatch.setattr(attention, "checks", list)
    monkeypatch.setattr(capacity, "checks", lambda: [Check("capacity", str, "")])
    monkeypatch.setenv("LD_LIBRARY_PATH", "/home/ada/lib")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setenv("JAX_SOMETHING", "unlisted")
    monkeypatch.setenv("PE_RESEARCH_REVISION", "swordfish")
    (tmp_path / "file").touch()
    assert main(["doctor", "--workdir", str(tmp_path / "file")]) == 2
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "CUDA_VISIBLE_DEVICES=0,1; LD_LIBRARY_PATH=<hidden>" in printed
    assert "cannot open <hidden> with <hidden>. Try again." in printed and "is a file" in printed
    for private in ("ada", "babbage", "swordfish", "unlisted", tmp_path.name):
        assert private not in printed
