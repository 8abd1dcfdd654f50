"""Real servers for the tests, on loopback, each stopped by its process id."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest


def program(name):
    """A program from `CHUNKIFY_TOOLS` or the PATH. CI installs them all, so there none may lack."""
    path = os.pathsep.join(
        [f"{os.environ.get('CHUNKIFY_TOOLS', '')}/bin", os.environ["PATH"], "/usr/sbin"]
    )
    if found := shutil.which(name, path=path):
        return found
    (pytest.fail if os.environ.get("CHUNKIFY_TOOLS") else pytest.skip)(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_for(ready, what):
    deadline = time.monotonic() + 90
    while not ready():
        assert time.monotonic() < deadline, f"{what} did not happen"
        time.sleep(0.1)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def running(*command, **environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | environment, **quiet
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


@contextlib.contextmanager
def minio(folder):
    """Yields the environment that leads S3 clients to it, and nowhere else."""
    port = free_port()
    (folder / "data/bucket").mkdir(parents=True)
    keys = {"MINIO_ROOT_USER": "test", "MINIO_ROOT_PASSWORD": "testsecret"}
    offline = dict.fromkeys(("MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"), "off")
    arguments = (
        "server",
        folder / "data",
        "--address",
        f"127.0.0.1:{port}",
        "--certs-dir",
        folder / "certs",
        "--quiet",
    )
    with running(program("minio"), *arguments, **keys, **offline):
        wait_for(lambda: listening(port), "MinIO's start")
        yield {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "testsecret",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }


@contextlib.contextmanager
def slurm():
    """Yields the path of a one-node cluster's configuration."""
    daemons = {name: program(name) for name in ("munged", "mungekey", "slurmctld", "slurmd")}
    host = socket.gethostname().partition(".")[0]
    if os.geteuid() or not socket.gethostbyname(host).startswith("127."):
        pytest.skip("SLURM needs root, and a host name that resolves to loopback")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)
        subprocess.run([daemons["mungekey"], "--create", "--keyfile", folder / "key"], check=True)
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "log", "seed")]
        stack.enter_context(
            running(daemons["munged"], "--foreground", f"--socket={folder}/munge", *files)
        )
        wait_for((folder / "munge").exists, "munged's start")
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "SlurmdPort": free_port(),
            "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge",
            **{
                name: folder / name
                for name in (
                    "StateSaveLocation",
                    "SlurmdSpoolDir",
                    "SlurmctldPidFile",
                    "SlurmdPidFile",
                )
            },
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "SlurmdParameters": "config_overrides",
            "ReturnToService": 2,
            "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000 State=UNKNOWN",
            "PartitionName": "debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP",
        }
        config = folder / "slurm.conf"
        config.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        for name in ("slurmctld", "slurmd"):
            stack.enter_context(running(daemons[name], "-D", SLURM_CONF=str(config)))

        def ask(*command):
            return subprocess.run(
                command,
                env=os.environ | {"SLURM_CONF": str(config)},
                capture_output=True,
                text=True,
            ).stdout

        wait_for(lambda: ask("sinfo", "-h", "-o", "%t").strip() == "idle", "SLURM's start")
        try:
            yield str(config)
        finally:
            ask("scancel", "--partition=debug")
            wait_for(lambda: not ask("squeue", "-h"), "the end of all jobs")
