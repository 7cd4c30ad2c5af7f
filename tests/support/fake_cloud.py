"""A project in Google's cloud, as the stand-in for gcloud keeps it."""

import json
import os
import shlex
import shutil
import sys

import fake_gcloud
from launching import program, write

PLACE = ["--project=project", "--zone=zone", "--spot"]
WORKDIR = "gs://bucket/a b 'c' $(touch pwned) 100%"
THEIRS = {"pe-research": {"node": "pe-research", "hosts": 1, "spot": False, "states": ["ACTIVE"]}}


class Cloud:
    """Puts the stand-in on the PATH, with a `uv` that lends the hosts this Python."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder / "cloud"
        state = {"resources": THEIRS, "calls": [], "lives": [], "faults": {}}
        state |= {"account": "me@project.iam.gserviceaccount.com", "expired": 0}
        state |= {"host_calls": [], "denied": [], "objects": {}}
        write(self.folder, {"state.json": json.dumps(state)})
        python, programs = shlex.quote(sys.executable), self.folder / "bin"
        stand_in = shlex.quote(fake_gcloud.__file__)
        program(programs, "gcloud", f'exec {python} -I -S {stand_in} "$@"')
        program(programs, "python3", f'exec {python} -I -S "$@"')
        # Whatever the launcher asks for, nothing here may go looking for a TPU.
        on_cpu = f'JAX_ASKED=$JAX_PLATFORMS JAX_PLATFORMS=cpu exec {python} "$@"'
        program(self.folder, "python", on_cpu)
        uv = '[[ -z $NO_NETWORK ]] && mkdir -p venv/bin && cp "$FAKE_CLOUD/python" venv/bin'
        program(programs, "uv", f'echo "$@" >>"$FAKE_CLOUD/uv.log"; {uv}')
        for name in ("bash", "date", "flock", "sleep", "stat", "timeout", "touch"):
            (programs / name).symlink_to(shutil.which(name))
        monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("FAKE_CLOUD", str(self.folder))

    def state(self):
        return fake_gcloud.opened(self.folder)

    def change(self, **changes):
        with self.state() as state:
            state.update(changes)

    def calls(self, verb):
        with self.state() as state:
            return [call[1:] for call in state["calls"] if call[0] == verb]

    def assert_cleaned_up(self, created):
        assert len(self.calls("create")) == created
        with self.state() as state:
            assert state["resources"] == THEIRS
        assert not list(fake_gcloud.worker_processes(self.folder / "hosts"))
