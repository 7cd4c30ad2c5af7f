"""`doctor` passes here, and each of its checks of the machine fails when its fault is planted."""

import dataclasses
import logging
import os
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tiny import TINY

from pe_research.cli import main
from pe_research.core import cudnn
from pe_research.doctor import attention, capacity, machine, methods
from pe_research.doctor.findings import Check, attempt, difference
from pe_research.training.devices import DeviceBudget
from pe_research.training.population import Population


def finding(checks, name):
    return attempt(next(check for check in checks if check.name == name))


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    train = {"steps": 10_000, "batch_size": 2, "max_length": 6, "curriculum": "fixed"}
    monkeypatch.setattr(capacity, "CONFIG", {"model": TINY["model"], "train": train})
    monkeypatch.setattr(capacity, "_SECONDS", 0)
    monkeypatch.setattr(attention, "_TOKENS", [16])


@pytest.fixture
def platforms():
    """Sets what JAX was asked for. It has started already, and stays on its devices."""
    jax.devices()
    before = jax.config.jax_platforms
    yield lambda asked: jax.config.update("jax_platforms", asked)
    jax.config.update("jax_platforms", before)


# The command.


@pytest.mark.slow
def test_this_machine_passes(tmp_path, capsys):
    assert main(["doctor", "--workdir", str(tmp_path / "new")]) == 0, capsys.readouterr().out
    report = capsys.readouterr().out
    names = set(re.findall(r"^ok +(\w+)", report, re.MULTILINE))
    assert {"versions", "devices", "workdir", "attention", "step", "capacity"} <= names
    assert methods.CONFIGS.keys() <= names and f"jax {jax.__version__}" in report
    assert ("unoptimized" in report) == (jax.default_backend() == "cpu")
    assert not any(tmp_path.iterdir()) and len(report.splitlines()) < 40


def test_a_failed_check_stops_no_other(monkeypatch, capsys):
    checks = [Check("first", lambda: 1 / 0, "Divide less."), Check("second", lambda: "fine", "")]
    monkeypatch.setattr(methods, "checks", lambda: checks)
    monkeypatch.setattr(attention, "checks", list)
    monkeypatch.setattr(capacity, "checks", lambda: [Check("last", lambda: "fine", "")])
    assert main(["doctor"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert re.search(r"1 of \d+ checks failed", report)
    assert re.search(r"FAILED first ZeroDivisionError .* by zero. Divide less. ok second", report)
    assert report.endswith("ok last fine ```")


# Devices.


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def on_the_bus(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": f"{vendor}\n", "sys/bus/pci/devices/0/class": kind}


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs JAX on the CPU")
@pytest.mark.parametrize(
    ("files", "chips", "idle"),
    [
        ({"dev/nvidia3": ""}, 0, "an NVIDIA GPU"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, 0, "an NVIDIA GPU"),
        (on_the_bus("0x10de", "0x030200"), 0, "an NVIDIA GPU"),  # With no driver.
        ({}, 4, "a TPU"),
        (on_the_bus("0x10de", "0x060400"), 0, ""),  # A bridge.
        (on_the_bus("0x8086", "0x030000"), 0, ""),
    ],
)
def test_an_idle_accelerator_is_a_fault_unless_the_cpu_was_asked_for(
    files, chips, idle, tmp_path, monkeypatch, platforms
):
    plant(tmp_path, files)
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(
        machine.hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (chips, None)
    )
    platforms(None)
    unasked = finding(machine.checks(), "devices")
    platforms("cpu")
    asked = finding(machine.checks(), "devices")
    assert (unasked.status, asked.status) == (int(bool(idle)), 0)
    assert (f"has {idle}" in asked.text) == (f"has {idle}" in unasked.text) == bool(idle)
    assert ("`cuda` extra" in unasked.text) == bool(idle)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs JAX on the CPU")
def test_a_gpu_that_was_asked_for_and_is_absent_is_a_mistake(platforms):
    platforms("cuda,cpu")
    found = finding(machine.checks(), "devices")
    assert found.status == 2
    assert "'cuda,cpu'" in found.text and "nvidia-smi" in found.text


def test_the_driver_is_named(tmp_path, monkeypatch):
    line = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release (me@box)\n"
    plant(tmp_path, {"proc/driver/nvidia/version": line})
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    assert finding(machine.checks(), "versions").text.endswith("NVIDIA driver 580.65.06")


@pytest.mark.slow
def test_if_jax_cannot_start_the_cpu_is_checked_and_several_devices_share_a_batch():
    script = (
        "from pe_research.doctor import attempt, machine, methods\n"
        "print([attempt(check).status for check in machine.checks()])\n"
        "print([attempt(check).status for check in methods.shared_batch_checks()])"
    )
    environment = os.environ | {"JAX_PLATFORMS": "taken", "JAX_NUM_CPU_DEVICES": "2"}
    ran = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert ran.stdout.splitlines() == [b"[0, 0, 0, 2]", b"[0]"], ran.stderr


# Numbers.


def test_a_difference_is_the_largest_share_of_an_array():
    expected = [np.array([3.0, 4.0]), np.array([1.0]), np.array([1e-9])]
    found = [np.array([3.0, 4.5]), np.array([1.2]), np.array([-1e-9])]
    assert difference(found, expected) == pytest.approx(0.2)
    assert np.isnan(difference([*found[:2], np.array([np.nan])], expected))


def in_tensorfloat32(tree):
    return jax.tree.map(lambda a: (a.view(np.uint32) & np.uint32(0xFFFFE000)).view(a.dtype), tree)


def scaled(tree, factor):
    return jax.tree.map(lambda a: a * factor, tree)


@pytest.mark.parametrize("fault", ["", "rounding", "loss", "gradient", "nan"])
def test_a_wrong_training_step_is_found(fault, monkeypatch):
    train = Population.train

    def faulty(self, state, *arguments):
        if fault == "rounding":
            state = state._replace(weights=in_tensorfloat32(state.weights))
        state, metrics = train(self, state, *arguments)
        moments = scaled(state.optimizer, {"gradient": 1.001, "nan": np.nan}.get(fault, 1))
        return state._replace(optimizer=moments), scaled(metrics, 1.001 if fault == "loss" else 1)

    monkeypatch.setattr(Population, "train", faulty)
    found = finding(methods.checks(), "fields")
    assert found.status == bool(fault) and "gradients" in found.text
    assert ("Do not trust" in found.text) == bool(fault)


@jax.custom_vjp
def with_half_the_gradient(x):
    return x


with_half_the_gradient.defvjp(lambda x: (x, None), lambda _, d_x: (d_x / 2,))


@pytest.mark.parametrize(
    ("dtype", "fault", "cases"),
    [
        ("float32", "mask", ["causal with no bias", "causal with a learned bias"]),
        ("bfloat16", "bias", ["causal with a learned bias", "not causal with a learned bias"]),
    ],
)
def test_wrong_fused_attention_is_found(dtype, fault, cases, monkeypatch):
    attend = attention.attend

    def faulty(encoding, params, q, k, v, ctx, fused):
        if fused and fault == "mask":
            ctx = ctx.replace(dims=dataclasses.replace(ctx.dims, causal=False))
        if fused and fault == "bias":
            params = jax.tree.map(with_half_the_gradient, params)
        return attend(encoding, params, q, k, v, ctx, fused=fused)

    monkeypatch.setattr(attention, "attend", faulty)
    monkeypatch.setattr(attention, "_TOLERANCES", {dtype: attention._TOLERANCES[dtype]})
    found = finding(attention.checks(), "attention")
    assert found.status == 1 and re.findall(r" if (.*?bias)", found.text) == cases


def test_what_is_logged_of_cudnn_is_shown_censored(caplog):
    with attention.cudnn_verdicts() as verdicts:
        logging.getLogger(cudnn.__name__).info("cuDNN is not used: no /home/ada/libcudnn.so")
    assert finding(attention.cudnn_checks(verdicts), "cuDNN").text.endswith("used: no <hidden>")
    assert not caplog.records


# Time and memory.


def test_a_step_is_timed_without_its_compile(monkeypatch):
    def train(self, state, start, stop, report, interrupted):
        for now in (30.0, 30.25, 30.5, 30.75):
            monkeypatch.setattr(capacity, "time", types.SimpleNamespace(monotonic=lambda t=now: t))
            report(1)
        return state, None

    monkeypatch.setattr(Population, "train", train)
    monkeypatch.setattr(capacity, "local_budget", lambda: DeviceBudget(1e9, cores=1))
    assert finding(capacity.checks(), "step").text.startswith("250.0 ms")


def test_a_step_that_is_not_finite_is_found(monkeypatch):
    state = capacity.random_state

    def broken(shapes):
        return state(shapes)._replace(weights=scaled(state(shapes).weights, jnp.nan))

    monkeypatch.setattr(capacity, "random_state", broken)
    found = finding(capacity.checks(), "step")
    assert found.status == 1 and "not finite. Do not trust" in found.text


@pytest.mark.slow
def test_as_many_models_as_fit_on_a_device_are_trained(monkeypatch, trained):
    roomy = DeviceBudget(1e9, on_accelerator=True)
    needed = capacity._population(1, roomy).program().bytes_needed
    budget = dataclasses.replace(roomy, memory=3.9 * needed)
    monkeypatch.setattr(capacity, "local_budget", lambda: budget)
    monkeypatch.setattr(capacity, "accelerators", lambda: 1)
    checks = capacity.checks()
    assert finding(checks, "capacity").text.startswith("3 default models")
    assert "step of 3 at once" in finding(checks, "full load").text
    assert [seeds for seeds, _, _ in trained] == [[0, 1, 2]]

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    monkeypatch.setattr(Population, "train", exhausted)
    found = finding(checks, "full load")
    assert found.status == 1 and "RESOURCE_EXHAUSTED: Out of memory. End other" in found.text


@pytest.mark.slow
def test_a_device_that_holds_no_model_is_found(monkeypatch):
    monkeypatch.setattr(capacity, "local_budget", lambda: DeviceBudget(1000, cores=1))
    found = finding(capacity.checks(), "capacity")
    assert found.status == 1 and "a sweep may use 1.0 kB. End other programs" in found.text
