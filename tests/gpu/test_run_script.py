"""`./run` sets up the GPU's library as soon as torch can use the GPU, and says so while it cannot."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_a_driver_that_is_too_old_is_reported_until_it_is_updated(tmp_path):
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    scripts = {"pip": 'echo "pip $*"', "python": 'echo "$USABLE_CUDA"', "aebgpu": "echo ran", "nvidia-smi": "true"}
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\n{script}\n")
        (programs / name).chmod(0o755)
    shutil.copy(Path(__file__).parents[2] / "run", tmp_path)

    def run(usable_cuda):
        environment = {"PATH": f"{programs}:{os.environ['PATH']}", "USABLE_CUDA": usable_cuda}
        done = subprocess.run([tmp_path / "run", "demo"], env=environment, capture_output=True, text=True, check=True)
        assert done.stdout.endswith("ran\n")
        return "torch cannot use" in done.stderr, "[cu13]" in done.stdout

    warned_and_installed = [run(""), run(""), run("13"), run("13")]
    assert warned_and_installed == [(True, False), (True, False), (False, True), (False, False)]
