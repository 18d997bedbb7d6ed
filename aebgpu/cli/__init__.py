"""The `aebgpu` command. Each subcommand is a module with `run(options)`, imported only when it is asked for."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

from aebgpu.cli.arguments import build_parser
from aebgpu.cli.messages import note, reworded


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, as in the files that we write
    try:
        with reworded():
            importlib.import_module(f"aebgpu.cli.{options.command}").run(options)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `| head` has seen enough; stop Python from flushing into the pipe at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        problem = f"this command needs {error.name}. Run `pip install pandas pyarrow matplotlib python-calamine`."
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except (ValueError, ImportError) as error:
        problem = str(error)
    note(f"aebgpu {options.command}: {problem}")
    return 1
