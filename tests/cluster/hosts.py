"""Two machines on one: network namespaces, joined by veth and with no route out. It takes root."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from support import Daemon, environment, is_running, wait_until

ADDRESSES = {"north": "192.0.2.1", "south": "192.0.2.2"}
RAY_PORT = 6379
RAY_ADDRESS = f"{ADDRESSES['north']}:{RAY_PORT}"

_UNSHARE = ["unshare", "--net", "--mount", "--uts"]
_VARIABLES = {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), environment()["PYTHONPATH"]]),
    "GLOO_SOCKET_IFNAME": "eth0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # Or they starve beside anything else that the machine runs.
    "RAY_prestart_worker_first_driver": "0",
}


def why_impossible():
    """None where hosts can be made."""
    for program in ("ip", "unshare", "nsenter", "setpriv", "mount", "hostname"):
        if not shutil.which(program):
            return f"`{program}` is missing: install iproute2, util-linux, mount and hostname"
    command = [*_UNSHARE, "ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "other"]
    trial = subprocess.run(command, capture_output=True, text=True)
    return f"network namespaces and veth take root: {trial.stderr.strip()}" if trial.returncode else None


class Host:
    def __init__(self, name, folder):
        self.name, self.ip, self.folder = name, ADDRESSES[name], folder
        self._started = []
        # The namespaces last until this process reads end-of-file, so they never outlive ours.
        self._holder = subprocess.Popen(
            [*_UNSHARE, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._holder.stdout.readline()
        self.pid = self._holder.pid
        self._network = os.readlink(f"/proc/{self.pid}/ns/net")
        assert self._network != os.readlink("/proc/self/ns/net")

    def prefix(self, cwd=None):
        """Put before a command, it runs the command on this host with the same pid."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts", f"--wd={cwd or self.folder}"]
        return [*enter, "setpriv", "--pdeathsig=KILL"]

    def run(self, *command):
        subprocess.run([*self.prefix(), *map(str, command)], check=True)

    def start(self, log, *command, cwd=None, **variables):
        with open(log, "a") as output:
            process = subprocess.Popen(
                [*self.prefix(cwd), *map(str, command)],
                env=environment(**_VARIABLES | variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._started.append(process)
        return process

    def daemon(self, address, *arguments, cwd=None, **variables):
        return Daemon(address, *arguments, env=_VARIABLES | variables, prefix=self.prefix(cwd))

    def processes(self):
        """Only what was started through this object can be in its namespace."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != self.pid and os.readlink(f"/proc/{process.pid}/ns/net") == self._network:
                    found.append(process)
        return found

    def crash(self):
        """Kill every process. All are stopped first, so that none can react to the death of another."""

        def all_are_dead():
            processes = self.processes()
            for act in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        act(process)
            return not any(map(is_running, processes))

        wait_until(all_are_dead, f"the processes of {self.name} to die")
        while self._started:
            self._started.pop().wait()

    def close(self):
        self.crash()
        self._holder.communicate()

    def start_ray(self, cpus, store_bytes=2**28):
        """North is the head. Returns once the node has joined."""
        head = [f"--port={RAY_PORT}", "--head", "--include-dashboard=false", f"--temp-dir={self.folder}/ray"]
        log = self.folder / f"ray-{self.name}.log"
        log.write_text("")
        process = self.start(
            log,
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"),
            *(f"--node-ip-address={self.ip}", f"--num-cpus={cpus}", f"--object-store-memory={store_bytes}"),
            *(head if self.name == "north" else [f"--address={RAY_ADDRESS}"]),
            PYTHONUNBUFFERED="1",
        )

        def has_joined():
            assert process.poll() is None, log.read_text()
            return "Ray runtime started" in log.read_text()

        wait_until(has_joined, f"Ray on {self.name}", timeout=150)


@contextmanager
def two_hosts():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts", dir="/tmp")))  # Short.
        names = folder / "hosts"
        names.write_text(
            "127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in ADDRESSES.items())
        )
        hosts = []
        for name in ADDRESSES:
            hosts.append(Host(name, folder))
            stack.callback(hosts[-1].close)
        north, south = hosts
        north.run(*f"ip link add name eth0 type veth peer name eth0 netns {south.pid}".split())
        for host in hosts:
            host.run("hostname", host.name)
            host.run("mount", "--bind", names, "/etc/hosts")
            host.run("ip", "address", "add", f"{host.ip}/30", "dev", "eth0")
            for link in ("lo", "eth0"):
                host.run("ip", "link", "set", link, "up")
        yield north, south
