"""A real two-node SLURM cluster, in a network namespace of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.runs import wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip", "unshare", "nsenter", "bwrap")
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=10
StateSaveLocation={root}/state
SlurmctldPidFile={root}/slurmctld.pid
SlurmctldLogFile={root}/slurmctld.log
SlurmdSpoolDir={root}/spool-%n
SlurmdPidFile={root}/slurmd-%n.pid
SlurmdLogFile={root}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
ReturnToService=2
MinJobAge=3600
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
"""


def obstacle():
    """Why the cluster cannot start here, or None."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"SLURM is not installed (no {missing[0]}); see docs/development.md"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False).returncode:
        return "SLURM's tests need root, to make a network namespace"
    return None


class Cluster:
    def __init__(self, root, holder):
        self.root = root
        self.prefix = ["nsenter", f"--net=/proc/{holder}/ns/net"]

    def options(self):
        return {"env": os.environ | {"SLURM_CONF": str(self.root / "slurm.conf")}, "text": True}

    def attempt(self, *command, **options):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        arguments = [*self.prefix, *map(str, command)]
        options.setdefault("cwd", self.root)
        return subprocess.run(arguments, check=False, **output, **self.options(), **options)

    def call(self, *command, **options):
        result = self.attempt(*command, **options)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def jobs(self, states="PD,R,CG"):
        """By the name of the stage or array: (id, state)."""
        lines = self.call(
            "squeue", "-h", f"--states={states}", "--sort=i", "-o", "%F %T %j"
        ).splitlines()
        return {line.rpartition(".")[2]: tuple(line.split()[:2]) for line in lines}

    def drain(self):
        wait_for(lambda: not self.jobs(), seconds=600, pause=0.5)


@contextlib.contextmanager
def started():
    with contextlib.ExitStack() as stack:

        def daemon(*command, **options):
            process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **options)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return process

        root = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        # SLURM's daemons listen on every address, so they get a network with only loopback in it.
        network = "ip link set lo up && ip addr add 127.0.0.2/8 dev lo && echo && exec sleep 7200"
        holder = daemon("unshare", "--net", "sh", "-c", network, stdout=subprocess.PIPE)
        holder.stdout.readline()
        cluster, host = Cluster(root, holder.pid), socket.gethostname().partition(".")[0]
        (root / "slurm.conf").write_text(CONFIG.format(root=root, host=host))
        (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        munge = [f"--{option}={root}/munge.{suffix}" for option, suffix in files.items()]
        daemon(*cluster.prefix, "munged", "--foreground", "--force", *munge)
        wait_for((root / "munge.socket").exists, seconds=30)
        for command in ("slurmctld -D -c", "slurmd -D -N n1", "slurmd -D -N n2"):
            daemon(
                *cluster.prefix, *command.split(), stdout=subprocess.DEVNULL, **cluster.options()
            )
        idle = lambda: cluster.attempt("sinfo", "-hN", "-o", "%T").stdout.split() == ["idle"] * 2  # noqa: E731
        wait_for(idle, seconds=60, pause=0.3)
        stack.callback(cluster.drain)
        stack.callback(cluster.call, "scancel", "--user=root")
        yield cluster
