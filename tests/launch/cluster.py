"""SSH and Slurm on the two test hosts. Keys, settings and daemons exist only inside them."""

import os
import subprocess
import time

from benchmarks.hosts import ADDRESSES

PROGRAMS = ("unshare", "nsenter", "ip", "sshd", "pdsh", "slurmctld", "slurmd")


def start_ssh(hosts, folder):
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (folder / "known_hosts").write_text(f"* {key.with_suffix('.pub').read_text()}")
    (folder / "ssh_config").write_text(f"IdentityFile {key}\nUserKnownHostsFile {folder}/known_hosts\n")
    (folder / "sshd_config").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPasswordAuthentication no\n"
        f"SetEnv OMP_NUM_THREADS=1 PATH={os.environ['PATH']}\n"
    )
    for host in hosts:
        host.run(
            f"mount --bind {folder}/ssh_config /etc/ssh/ssh_config\n"
            f"mkdir /run/sshd; $(command -v sshd) -f {folder}/sshd_config"
        )


def start_slurm(hosts, folder):
    nodes = "".join(f"NodeName={name} NodeAddr={address} CPUs=2\n" for name, address in ADDRESSES.items())
    (folder / "slurm.conf").write_text(
        f"ClusterName=test\nSlurmctldHost=node0({ADDRESSES['node0']})\n"
        "AuthType=auth/none\nCredType=cred/none\nProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\n"
        "StateSaveLocation=/run/slurm-state\nSlurmdSpoolDir=/run/slurm-spool\n"
        "SlurmdParameters=config_overrides\nReturnToService=2\nMailProg=/bin/true\nKillWait=2\n"
        f"{nodes}PartitionName=all Nodes=ALL Default=YES\n"
    )
    # Nothing here uses cgroups. Naming a version only keeps slurmd from looking for their mount.
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    for host in hosts:
        host.run(f"mount --bind {folder} /etc/slurm; mkdir /run/slurm-state /run/slurm-spool")
    hosts[0].run("slurmctld")
    for host in hosts:
        host.run("slurmd")
    for _ in range(60):
        if (
            hosts[0].start("sinfo", "-h", "-o", "%T %D", stdout=subprocess.PIPE).communicate()[0]
            == b"idle 2\n"
        ):
            return
        time.sleep(1)
    raise TimeoutError("Slurm's nodes did not come up")
