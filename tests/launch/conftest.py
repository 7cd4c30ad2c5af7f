"""The fixtures of the Cloud TPU launcher's tests."""

import sys

import cloud_tpu
import fake_gcloud
import pytest
import shipping
from fake_cloud import PLACE, WORKDIR, Cloud
from launching import AWKWARD, awkward_sweep, probe_fork, write
from needs import require


@pytest.fixture
def cloud(tmp_path, monkeypatch, gcs):
    require(sys.platform == "linux", "The stand-in's hosts need Linux.")
    cloud = Cloud(tmp_path, monkeypatch)
    yield cloud
    fake_gcloud.power_off(cloud.folder / "hosts")


@pytest.fixture
def launch(cloud, tmp_path, monkeypatch, capsys):
    """Launches a fork that trains nothing, and returns the exit status and what was printed."""
    probe_fork(tmp_path, monkeypatch)
    monkeypatch.setattr("shipping.Shipment.conclude", lambda self, assignment: 0)
    monkeypatch.setattr("tpu_hosts.PATIENCE", 3)

    def launch(*flags, setup="", lives=(["ACTIVE"],) * 3, **faults):
        cloud.change(lives=lives, faults=faults)
        write(tmp_path, {AWKWARD: setup or ""})
        own = [*PLACE, "--accelerator-type=v5e-8", "--poll=0.05"]
        own += [] if setup is None else ["--setup", AWKWARD]
        sweep = awkward_sweep(tmp_path, WORKDIR)
        status = shipping.exit_status(cloud_tpu.main, [*own, *sweep, *flags])
        return status, "".join(capsys.readouterr())

    return launch
