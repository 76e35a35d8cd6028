"""Reads the code blocks of a page in docs/, and runs its commands."""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

from click.testing import CliRunner

import embank.cli
import embank_server.cli
from harness.servers import ROOT, launch

PROGRAMS = {"embank": embank.cli.main, "embank-server": embank_server.cli.main}


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def commands(script):
    """The words of each command, without comments or a closing `&`."""
    lines = script.replace("\\\n", " ").splitlines()
    return [shlex.split(line.removesuffix("&"), comments=True) for line in lines]


class Shell(ExitStack):
    """Runs commands in the current folder, and stops their servers at the end.

    A server gets a free port on loopback, which stands for its documented one in later commands.
    """

    def __init__(self):
        super().__init__()
        self.servers = {}  # By documented port.

    def run(self, script, exit_codes=(0,), **env):
        """Returns what each command printed, but for the servers."""
        outputs = []
        for program, *words in commands(script):
            if program == "embank-server" and words[0] in ("serve", "route"):
                self._start(words)
                continue
            arguments = list(map(self._with_real_port, words))
            result = CliRunner(env=env).invoke(PROGRAMS[program], arguments, catch_exceptions=False)
            assert result.exit_code in exit_codes, (words, result.output)
            outputs.append(result.stdout)
        return outputs

    def _start(self, words):
        addresses = {"--listen": "127.0.0.1:50051"}
        for flag in "--listen", "--metrics-listen":
            if flag in words:
                at = words.index(flag)
                addresses[flag] = words.pop(at + 1)
                del words[at]
        # The server runs in another folder.
        words = [Path(w).absolute() if Path(w).exists() else self._with_real_port(w) for w in words]
        port = addresses["--listen"].rpartition(":")[2]
        self.servers[port] = self.enter_context(launch(*words, env={"EMBANK_DEVICE": "cpu"}))

    def _with_real_port(self, word):
        host, _, port = word.rpartition(":")
        if host not in ("localhost", "127.0.0.1"):
            return word
        return f"{host}:{self.servers[port].address.rpartition(':')[2]}"
