"""Hosts that share this machine's files, but not its network, hostname or processes."""

import subprocess

import psutil

from tests.support.processes import environment

# This shell is the host's first process, and the kernel ends the others with it. It ends when
# its input closes, so not even a killed test run leaves a process or a network device behind.
BOOT = """
hostname "$1"
mount --bind "$2" /etc/hosts
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
echo up
read -r
"""


def clean_environment(**extra):
    """Without the variables of a real cluster that the tests may be running on."""
    foreign = ("SLURM", "SBATCH_", "SRUN_", "SQUEUE_", "SINFO_", "ITW_", "MASTER_", "GLOO_")
    kept = {name: value for name, value in environment().items() if not name.startswith(foreign)}
    del kept["OMP_NUM_THREADS"]  # The job script's to choose.
    return kept | {name: str(value) for name, value in extra.items()}


class Host:
    def __init__(self, name, hosts_file):
        self.name = name
        namespaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]
        self._keeper = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-ec", BOOT, "boot", name, hosts_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._keeper.stdout.readline() == b"up\n", f"{name} did not boot"
        (first,) = psutil.Process(self._keeper.pid).children()
        self.pid = first.pid

    def run(self, *words, cwd="/", env=None, timeout=60, check=True):
        enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount", "--pid"]
        result = subprocess.run(
            [*enter, "env", f"--chdir={cwd}", *map(str, words)],
            env=clean_environment(**(env or {})),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not (check and result.returncode), f"{words}: {result.stdout}{result.stderr}"
        return result

    def lay_cable(self, port, other, other_port):
        # Only the network is entered: the other host's process id means nothing in here.
        enter = ["nsenter", f"--target={self.pid}", "--net"]
        peer = ["peer", "name", other_port, "netns", str(other.pid)]
        subprocess.run([*enter, "ip", "link", "add", port, "type", "veth", *peer], check=True)

    @property
    def is_on(self):
        return self._keeper.returncode is None

    def power_off(self):
        if self.is_on:
            self._keeper.communicate(timeout=60)
