"""`aebgpu export`: write a model as an ONNX graph."""

import argparse

import aebgpu
from aebgpu.cli.outputs import check_output


def run(options: argparse.Namespace) -> None:
    check_output(options.out, options.model, replaces=lambda path: path.suffix.lower() == ".onnx")
    aebgpu.load(options.model, device=options.device).export(options.out, options.level)
    print(f"Wrote {options.out}.")
