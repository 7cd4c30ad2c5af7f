"""What is installed, and which devices JAX has found."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax
from jax._src import hardware_utils  # It knows the PCI ids of TPUs.

from pe_research.core.cores import core_count
from pe_research.doctor.findings import Check, Fault
from pe_research.doctor.privacy import censored
from pe_research.workers import gpus, provenance
from pe_research.workers.handles import device_names, require_platform, worker_limit
from pe_research.workers.machine import host_memory

_ROOT = Path("/")
_ACCELERATOR_PACKAGES = re.compile(r"jax-cuda\d+-plugin|nvidia-cudnn-cu\d+|libtpu")
_VARIABLES = (
    *("JAX_PLATFORMS", "JAX_DEFAULT_MATMUL_PRECISION", "JAX_ENABLE_X64", "XLA_FLAGS"),
    *("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_PREALLOCATE"),
    *("CUDA_VISIBLE_DEVICES", "LD_LIBRARY_PATH", "TPU_VISIBLE_CHIPS", "TPU_PROCESS_BOUNDS"),
    *("TPU_CHIPS_PER_PROCESS_BOUNDS", "PE_RESEARCH_CORES"),
)
_REINSTALL = "Install the package again, at the versions in requirements.txt."
_FOR_A_DEVICE = (
    "For a GPU, check that nvidia-smi lists it, and install the `cuda` extra, or `cuda12` for a "
    "driver older than 580. For a TPU, install the `tpu` extra, and end any other process that "
    "has the chips. To use the CPU on purpose, set JAX_PLATFORMS=cpu."
)


def checks() -> list[Check]:
    return [
        Check("versions", _versions, _REINSTALL),
        Check("host", _host, _REINSTALL),
        Check("variables", _variables, _REINSTALL),
        Check("devices", _devices, _FOR_A_DEVICE),
    ]


def _versions() -> str:
    found = dict(provenance.versions())
    if commit := re.fullmatch(r"([0-9a-f]{7})[0-9a-f]*(-dirty)?", provenance.revision()):
        found["commit"] = "".join(commit.groups(""))
    for package in importlib.metadata.distributions():
        if _ACCELERATOR_PACKAGES.fullmatch(name := str(package.name).replace("_", "-")):
            found[name] = package.version
    if driver := re.search(r"NVRM.*? (\d+\.[\d.]+) ", _text("proc/driver/nvidia/version")):
        found["NVIDIA driver"] = driver[1]
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _host() -> str:
    processor = re.findall(r"^model name\s*: (.*)", _text("proc/cpuinfo"), re.MULTILINE)[:1]
    sizes = f"cores: {core_count()}, memory: {host_memory() / 1e9:.0f} GB"
    return f"{', '.join([f'{platform.system()} {platform.machine()}', *processor])}; {sizes}"


def _variables() -> str:
    given = {name: censored(value) for name in _VARIABLES if (value := os.environ.get(name))}
    return "; ".join(f"{name}={value}" for name, value in given.items()) or "none set"


def _devices() -> str:
    asked = jax.config.jax_platforms  # type: ignore[attr-defined]
    if asked and "cpu" not in asked.split(","):  # The other checks compare with it.
        jax.config.update("jax_platforms", f"{asked},cpu")
    try:
        require_platform()
        found = f"{device_names()}; workers: up to {worker_limit(None)}"
    finally:
        _fall_back_to_the_cpu()
    if gpus.local_gpus() and (obstacle := gpus.obstacle()):
        found += f". Units will not share a GPU. {censored(obstacle)}."
    if jax.default_backend() == "cpu" and (idle := _accelerator_present()):
        if not (asked or "").startswith("cpu"):
            raise Fault(f"This machine has {idle}, but JAX runs on the CPU.")
        found += f". This machine has {idle}, which JAX_PLATFORMS leaves unused."
    return found


def _fall_back_to_the_cpu() -> None:
    """If JAX cannot start at all, so that the other checks can run."""
    try:
        jax.devices()
    except RuntimeError:
        jax.config.update("jax_platforms", "cpu")


def _accelerator_present() -> str:
    """A GPU with no driver shows only on the PCI bus, and one under WSL only by its library."""
    vendors = _ROOT.glob("sys/bus/pci/devices/*/vendor")
    nvidia = [path.parent for path in vendors if _text(path).strip() == "0x10de"]
    is_on_bus = any(_text(device / "class").startswith("0x03") for device in nvidia)  # Displays.
    if is_on_bus or [*_ROOT.glob("dev/nvidia[0-9]*"), *_ROOT.glob("usr/lib/wsl/lib/libcuda.so*")]:
        return "an NVIDIA GPU"
    return "a TPU" if hardware_utils.num_available_tpu_chips_and_device_id()[0] else ""


def _text(name: str | Path) -> str:
    return (_ROOT / name).read_text() if (_ROOT / name).is_file() else ""
