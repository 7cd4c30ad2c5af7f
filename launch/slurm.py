"""Submits a sweep to Slurm, as an array of workers that requeue."""

import hashlib
import io
import shlex
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

import shipping

from pe_research.errors import UsageError

_SCRIPT = "launch/slurm_job.sh"


def main(argv: Sequence[str]) -> int:
    parser = shipping.launcher_parser(__doc__)
    parser.add_argument(
        "--tasks", type=shipping.count, required=True, metavar="N", help="workers in the array"
    )
    parser.add_argument(
        "--sbatch",
        action="append",
        default=[],
        metavar="FLAG",
        help="a flag for sbatch, as in --sbatch=--gpus=1; may be repeated",
    )
    parser.add_argument(
        "--stage",
        type=Path,
        default=shipping.FORK / "out/slurm",
        metavar="DIR",
        help="a folder that every node sees, for snapshots and logs (default: out/slurm)",
    )
    options, sweep_arguments = parser.parse_known_args(argv)
    if not options.dry_run:
        shipping.require_program("sbatch", "Launch from the cluster's login node.")
    shipment = shipping.prepare(sweep_arguments)
    stage = options.stage.expanduser().resolve()
    if stage.is_relative_to(Path(shipment.workdir).resolve()):
        raise UsageError(f"The stage {stage} is inside the workdir. Pass another --stage.")
    if "\\" in str(stage):
        raise UsageError(f"Slurm cannot log in {stage}: it has a backslash. Pass another --stage.")

    own = [
        f"--array=0-{options.tasks - 1}",
        "--nodes=1",
        "--ntasks=1",
        "--requeue",
        "--signal=B:USR1@90",  # Before the time limit, to the job's script.
        "--open-mode=append",
        "--parsable",
    ]
    reserved = ["--chdir", "--output", *(flag.partition("=")[0] for flag in own)]
    shipping.check_passed_on(options.sbatch, reserved)

    def sbatch(folder: Path) -> list[str]:
        place = [f"--chdir={folder}", f"--output={str(folder).replace('%', '%%')}/worker-%a.log"]
        job = [str(folder / _SCRIPT), sys.executable, shipment.revision, *shipment.command]
        return ["sbatch", "--job-name=pe-research", *options.sbatch, *place, *own, *job]

    shipping.say(shipment.summary(options.tasks))
    if options.dry_run:
        script = shipment.files[_SCRIPT].decode()
        print(f"{shlex.join(sbatch(stage / 'SNAPSHOT'))}\n\n# {_SCRIPT}:\n{script}", end="")
        return 0
    shipment.assign(options.tasks, last_reports=True)
    archive = shipment.archive()
    folder = stage / hashlib.sha256(archive + repr(sbatch(stage)).encode()).hexdigest()[:12]
    _unpack(archive, folder)
    submitted = subprocess.run(sbatch(folder), stdout=subprocess.PIPE, text=True)
    if submitted.returncode:
        raise UsageError("sbatch refused the job, for the reason above.")
    job_id = submitted.stdout.strip().partition(";")[0]
    shipping.say(f"Submitted. Logs: {folder}/worker-*.log\nTo stop: scancel {job_id}")
    print(job_id)
    return 0


def _unpack(archive: bytes, folder: Path) -> None:
    """The folder is named by its contents, so one that exists is right, and may be in use."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            partial = Path(temporary, "snapshot")
            zipfile.ZipFile(io.BytesIO(archive)).extractall(partial)
            (partial / ".gitignore").write_text("*\n")  # Or the next snapshot could hold this one.
            partial.rename(folder)


if __name__ == "__main__":
    sys.exit(shipping.exit_status(main, sys.argv[1:]))
