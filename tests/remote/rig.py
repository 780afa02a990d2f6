"""Two hosts on one machine, and a harness on one whose tools run on the other."""

from __future__ import annotations

import fcntl
import getpass
import json
import os
import signal
import socket
import subprocess
from pathlib import Path
from typing import Any

from model import Json, Model, call, say

TROUPE = os.environ["TROUPE"]
KEY = "the-models-secret-key"
# Each login gets mounts of its own. There `far` shows what is in `far-disk`, and `near` is empty.
LOGIN = """\
#!/bin/sh
export HOME={root}/far TMPDIR={root}/far/tmp PATH={root}/far/bin:/usr/bin:/bin LANG=C.UTF-8 FAR_TOKEN=far-secret
exec unshare {user} --mount sh -c 'mount --bind {root}/far-disk {root}/far && mount -t tmpfs none {root}/near &&
    cd && exec sh -c "$SSH_ORIGINAL_COMMAND"'
"""
SSHD = """\
ListenAddress 127.0.0.1:{port}
HostKey {root}/host-key
AuthorizedKeysFile {root}/user-key.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
UsePAM no
DisableForwarding yes
AcceptEnv *
ForceCommand {root}/login
"""
# It offers every variable that it has, so a key that reached ssh would show at the far end.
SSH = """\
Host far
    HostName 127.0.0.1
    Port {port}
    User {name}
    IdentityFile {root}/user-key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {root}/known-hosts
    GlobalKnownHostsFile none
    BatchMode yes
    SendEnv *
"""


def write(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


class Hosts:
    """`near` is on this side alone. The far host has the path `far`, whose files a test finds in `disk`."""

    def __init__(self, root: Path) -> None:
        self.root, self.near, self.far, self.disk = root, root / "near", root / "far", root / "far-disk"
        self.workspace, self.files = self.far / "wörk space", self.disk / "wörk space"
        for directory in (self.near / "start", self.far, self.files, self.disk / "tmp", self.disk / "bin"):
            directory.mkdir(parents=True)
        (self.disk / "bin/troupe").symlink_to(TROUPE)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for key in ("host-key", "user-key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / key], check=True)
        write(root / "known-hosts", f"[127.0.0.1]:{port} {(root / 'host-key.pub').read_text()}")
        write(root / "login", LOGIN.format(root=root, user="--map-root-user" if os.geteuid() else ""), 0o755)
        write(root / "sshd.conf", SSHD.format(root=root, port=port))
        write(root / "ssh.conf", SSH.format(root=root, port=port, name=getpass.getuser()))
        self.start_sshd()

    def start_sshd(self) -> None:
        command = ["/usr/sbin/sshd", "-D", "-e", "-f", str(self.root / "sshd.conf")]
        self.sshd = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        assert self.sshd.stderr
        said = self.sshd.stderr.readline()
        assert "Server listening" in said, said

    def stop_sshd(self) -> None:
        self.sshd.kill()
        self.sshd.wait()
        assert self.sshd.stderr
        self.sshd.stderr.close()

    def ssh_id(self) -> int:
        return int((self.near / "ssh.pid").read_text())

    def patch(self, rows: list[Json], **config: Any) -> Path:
        noting = ["sh", "-c", f'echo $$ >{self.near}/ssh.pid; exec "$@"', "sh"]
        command = [*noting, "ssh", "-F", str(self.root / "ssh.conf"), "-T", "far"]
        remote = {"name": "remote", "config": {"command": command, "workspace": "~/wörk space"} | config}
        swap = [{"id": "fs-sandbox", "disabled": True}, {"id": "subprocess", "disabled": True}, {"insert": [remote]}]
        write(self.near / "remote.yml", json.dumps(swap + rows))
        return self.near / "remote.yml"

    def hold(self) -> str:
        """A command that leaves a stubborn process with a lock, and then lets `await_held` return."""
        os.mkfifo(self.files / "held")
        return "(exec 9>lock; flock 9; trap '' TERM HUP; setsid sleep 600 &); echo >held"

    def await_held(self) -> None:
        (self.files / "held").read_text()

    def await_released(self) -> None:
        with (self.files / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)


class Harness:
    """The binary on the near host, with a scripted model."""

    def __init__(self, hosts: Hosts) -> None:
        self.hosts, self.model = hosts, Model()
        self.process: subprocess.Popen[bytes] | None = None
        self.options: dict[str, Any] = {
            "cwd": hosts.near / "start",
            "env": {
                "PATH": os.environ["PATH"],
                "HOME": str(hosts.near),
                "TMPDIR": str(hosts.near),
                "DEEPSEEK_API_KEY": KEY,
                "DEEPSEEK_BASE_URL": self.model.url,
            },
        }

    def run(self, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        command = [TROUPE, *map(str, arguments)]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False, **self.options
        )

    def serve(self, *rows: Json, **config: Any) -> None:
        command = [TROUPE, "--profile", "sdk", "--patch", str(self.hosts.patch(list(rows), **config))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **self.options)
        self.request("initialize", cwd=".", provider="deepseek-official", model="deepseek-flash")

    def request(self, method: str, **params: Any) -> Any:
        assert self.process and self.process.stdin and self.process.stdout
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        self.process.stdin.write(json.dumps(message).encode() + b"\n")
        self.process.stdin.flush()
        response = next(answer for answer in map(json.loads, self.process.stdout) if "id" in answer)
        assert "result" in response, response
        return response["result"]

    def begin(self, tool: str, **arguments: Any) -> str:
        """Has the model make a call, and gives its id."""
        block = call(tool, **arguments)
        self.model.reply(block)
        self.model.reply(say("ok"))
        self.prompt()
        return str(block["id"])

    def prompt(self) -> None:
        self.request("session/prompt", sessionId="s", contentBlocks=[{"type": "text", "text": "go on"}])

    def finish(self, call_id: str) -> str:
        self.request("session/wait", sessionId="s")
        return self.result(call_id)

    def result(self, call_id: str) -> str:
        """What the model was told of a call."""
        messages = (message for request in reversed(self.model.requests) for message in request["messages"])
        blocks = (block for message in messages for block in message["content"])
        return str(next(block for block in blocks if block.get("tool_use_id") == call_id)["content"][0]["text"])

    def call(self, tool: str, **arguments: Any) -> str:
        return self.finish(self.begin(tool, **arguments))

    def bash(self, command: str, **arguments: Any) -> str:
        return self.call("bash", description="Run it", command=command, **arguments)

    def bash_while_link(self, gets: signal.Signals) -> str:
        """Signals ssh in the middle of a command that counts its runs."""
        command = f"echo once >>runs; {self.hosts.hold()}; sleep 600"
        call_id = self.begin("bash", description="Hold on", command=command)
        self.hosts.await_held()
        os.kill(self.hosts.ssh_id(), gets)
        return self.finish(call_id)

    def told(self) -> str:
        """All of the model's latest request."""
        return json.dumps(self.model.requests[-1], ensure_ascii=False)

    def kill(self) -> None:
        if process := self.process:
            self.process = None
            process.kill()
            process.communicate()

    def close(self) -> None:
        self.kill()
        self.model.shutdown()
        self.model.server_close()
