"""What systemd and Kubernetes do to `thinkcap serve`."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from thinkcap.core import BudgetError
from thinkcap.gateway.ops import reloads, supervisor
from thinkcap.gateway.policy.config import Config
from thinkcap.gateway.policy.keys import Key
from thinkcap.gateway.policy.settings import Settings


@pytest.mark.parametrize(
    ("variable", "flags", "ports"),
    [
        ("tcp://127.0.0.1:80", [], [8484]),
        ("tcp://127.0.0.1:80", ["--port", "81"], [81]),
        ("82", [], [82]),
        ("65536", [], []),
        ("82", ["--port", "tcp://127.0.0.1:80"], []),
    ],
)
def test_a_services_url_is_not_taken_for_the_port(thinkcap, monkeypatch, variable, flags, ports):
    found = []
    monkeypatch.setenv("THINKCAP_PORT", variable)
    monkeypatch.setattr(supervisor, "serve", lambda settings, host, port, workers: found.append(port) or 0)
    status = thinkcap("serve", "--upstream", "http://127.0.0.1:1", *flags).status
    assert (status, found) == (0 if ports else 2, ports)


@pytest.mark.parametrize(("changed_at", "status"), [(None, 0), (100, 0), (300, 1)])
def test_the_units_reload_fails_once_the_environment_has_changed(tmp_path, changed_at, status):
    unit = (Path(__file__).parents[2] / "deploy/thinkcap.service").read_text()
    line = unit.split("ExecReload=")[1].splitlines()[0].replace("/etc/thinkcap/", "").replace("%t/", "")
    for name, time in {"thinkcap": 200, "env": changed_at}.items():
        if time:
            (tmp_path / name).touch()
            os.utime(tmp_path / name, (time, time))
    assert subprocess.run(shlex.split(line), cwd=tmp_path, check=False).returncode == status


def test_a_metrics_key_does_not_let_an_empty_file_be_reloaded(tmp_path):
    (path := tmp_path / "thinkcap.toml").write_text('[keys.a]\nkey = "a"')
    settings = Settings(Config(path), [], [Key("metrics", "m", models=())])
    path.write_text("")
    with pytest.raises(BudgetError, match="has no keys now"):
        reloads._reloaded(settings)
