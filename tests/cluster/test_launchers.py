"""Tests of the scripts in launch/."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

LAUNCH_DIRECTORY = Path(__file__).parents[2] / "launch"
FLAGS = ["--data", "it's $(mine); & `x`", "--gin.MESH={'fsdp': -1}", "--out=gs://bucket/run"]

# Runs `scp` and `ssh` in $HOME. With DROP_LINK, it disconnects once the job has started and then
# repeats the command, as gcloud does after a connection error.
FAKE_GCLOUD = """
cd "$HOME"
if [ "$4" = scp ]; then exec cp "$5" "${6#*:}"; fi
command=${*: -1}
if [ -n "${DROP_LINK:-}" ]; then
  setsid bash -c "${command#--command=}" >/dev/null 2>&1 &
  until [ -e starts ]; do sleep 0.01; done
  kill -HUP -- -$!
  if [ "$DROP_LINK" = permanently ]; then exit 255; fi
  touch release
fi
exec bash -c "${command#--command=}"
"""
FAKE_TRAIN = """
trap 'echo saved >&2; exit 143' TERM
echo start >>~/starts
for _ in {1..1000}; do [ -e ~/release ] && break; sleep 0.01; done
printf '%s\\n' "$SODA_JAX_EXTRAS" "${SODA_JAX_CHECKPOINT_SECONDS:-}" "${PYTHON:-}" "$@"
echo progress >&2
exit 3
"""
# Fails the version check, and installs $HOME/uv as pip would install uv.
OLD_PYTHON = '[ "$2" = pip ] && mkdir -p "$6/bin" && cp ~/uv "$6/bin/"'
FAKE_UV = """
case $2 in
  install) touch ~/installed ;;
  find) [ -e ~/installed ] && echo /managed/python3.15 ;;
esac
"""


def write_script(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{source}\n")
    path.chmod(0o755)


def get_dry_run_commands(script, *arguments, **variables):
    command = [LAUNCH_DIRECTORY / script, "--dry-run", *arguments]
    environment = {"PATH": os.environ["PATH"], **variables}
    process = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    return [shlex.split(line) for line in process.stdout.splitlines()]


@pytest.fixture
def run_tpu_script(tmp_path):
    """Return a function that runs tpu.sh against a fake gcloud, with `tmp_path` as the host."""
    checkout = tmp_path / "checkout"
    shutil.copytree(LAUNCH_DIRECTORY, checkout / "launch")
    for name in ("soda_jax", "gin_configs", "pyproject.toml", "setup.py", "README.md"):
        (checkout / name).touch()
    write_script(checkout / "launch" / "train.sh", FAKE_TRAIN)
    for name, source in {"gcloud": FAKE_GCLOUD, "python3": "", "python3.15": "false"}.items():
        write_script(tmp_path / "bin" / name, source)

    def run_script(*arguments, **variables):
        environment = {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "HOME": tmp_path}
        return subprocess.run(
            [checkout / "launch" / "tpu.sh", *arguments],
            capture_output=True,
            text=True,
            env=environment | variables,
            timeout=30,
        )

    return run_script


@pytest.mark.parametrize(("extras", "expected_extras"), [("", "cuda"), ("optuna", "cuda,optuna")])
def test_slurm_script_requests_one_task_per_gpu_and_requires_cuda(extras, expected_extras):
    ((executable, *options, job),) = get_dry_run_commands(
        "slurm.sh", "2", "8", "--time=1:00:00", "--", *FLAGS, SODA_JAX_EXTRAS=extras
    )
    assert executable == "sbatch"
    assert {"--nodes=2", "--ntasks-per-node=8", "--gpus-per-node=8", "--time=1:00:00"} < {*options}
    job_arguments = shlex.split(job.removeprefix("--wrap="))
    assert job_arguments[job_arguments.index("srun") + 3 :] == [
        f"SODA_JAX_EXTRAS={expected_extras}",
        "JAX_PLATFORMS=cuda,cpu",
        str(LAUNCH_DIRECTORY.resolve() / "train.sh"),
        *FLAGS,
    ]


def test_tpu_script_addresses_all_workers():
    _, copy, (*login, _, _) = get_dry_run_commands("tpu.sh", "slice", "--zone=a", "--", *FLAGS)
    assert copy[:5] + copy[6:] == [*login[:4], "scp", "slice:soda-jax.tgz", *login[6:]]
    assert login == shlex.split("gcloud compute tpus tpu-vm ssh slice --worker=all --zone=a")


def test_tpu_script_starts_job_once_when_gcloud_reconnects(run_tpu_script, tmp_path):
    variables = {"SODA_JAX_EXTRAS": "optuna", "SODA_JAX_CHECKPOINT_SECONDS": "900"}
    process = run_tpu_script("slice", "--", *FLAGS, DROP_LINK="once", **variables)
    assert (tmp_path / "starts").read_text() == "start\n"
    assert process.stdout.splitlines() == ["tpu,optuna", "900", "", *FLAGS]
    assert process.stderr.endswith("progress\n")
    assert process.returncode == 3


def test_tpu_script_rejects_second_job_until_first_is_stopped(run_tpu_script, tmp_path):
    assert run_tpu_script("slice", "--", *FLAGS, DROP_LINK="permanently").returncode == 255
    (tmp_path / "checkout" / "README.md").write_text("edited")
    rejected = run_tpu_script("slice", "--", *FLAGS)
    assert rejected.returncode == 1
    assert "a job is running" in rejected.stderr
    assert (tmp_path / "soda-jax" / "README.md").read_text() == ""
    for action in ("--stop", "--attach"):
        process = run_tpu_script(action, "slice")
        assert process.returncode == 143
        assert "saved" in process.stderr
    (tmp_path / "release").touch()
    assert run_tpu_script("slice", "--", *FLAGS).returncode == 3
    assert (tmp_path / "soda-jax" / "README.md").read_text() == "edited"


def test_tpu_script_installs_python_on_stock_image(run_tpu_script, tmp_path):
    write_script(tmp_path / "bin" / "python3", OLD_PYTHON)
    write_script(tmp_path / "uv", FAKE_UV)
    (tmp_path / "release").touch()
    assert run_tpu_script("slice", "--", *FLAGS).stdout.splitlines()[2] == "/managed/python3.15"


def test_tpu_script_reports_failed_python_installation(run_tpu_script, tmp_path):
    write_script(tmp_path / "bin" / "python3", "false")
    process = run_tpu_script("slice", "--", *FLAGS)
    assert process.returncode == 1
    assert "cannot install Python 3.15" in process.stderr
    assert not (tmp_path / "starts").exists()


def test_train_script_uses_versioned_python_if_python3_is_old(tmp_path):
    write_script(tmp_path / "python3", "false")
    write_script(tmp_path / "python3.15", '[ "$1" = -c ] || { echo "$@"; exit 3; }')
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SODA_JAX_VENV": tmp_path}
    process = subprocess.run(
        [LAUNCH_DIRECTORY / "train.sh"], capture_output=True, text=True, env=environment
    )
    assert process.stdout == f"-m venv {tmp_path}\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["slurm.sh", "two"], "Usage"),
        (["tpu.sh", "--stop"], "Usage"),
        (["tpu.sh", "slice", "--", "--out=runs/a"], "give --out gs://"),
    ],
)
def test_launcher_rejects_invalid_arguments(arguments, expected):
    with pytest.raises(subprocess.CalledProcessError) as error_info:
        get_dry_run_commands(*arguments)
    assert expected in error_info.value.stderr


@pytest.mark.parametrize(("venv_exists", "remedy"), [(False, "set PYTHON"), (True, "delete")])
def test_train_script_rejects_old_python_before_installing(tmp_path, venv_exists, remedy):
    for name in ("python", "pip")[: 1 + venv_exists]:
        write_script(tmp_path / "bin" / name, "false")
    environment = os.environ | {"SODA_JAX_VENV": tmp_path, "PYTHON": tmp_path / "bin" / "python"}
    process = subprocess.run(
        [LAUNCH_DIRECTORY / "train.sh"], capture_output=True, text=True, env=environment
    )
    (line,) = process.stderr.splitlines()
    assert process.returncode == 1
    assert f"is not Python 3.15 or later; {remedy}" in line
