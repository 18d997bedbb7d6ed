import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_operation_imports_another_in_a_circle():
    """Imports inside functions count too."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("aebgpu/ops/**/*.py")}

    def imported(path):
        statements = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        return {
            name for node in statements for each in node.names for name in (node.module, f"{node.module}.{each.name}")
        }

    graph = {module: imported(path) & paths.keys() for module, path in paths.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("aebgpu.ops.backend") < order.index("aebgpu.ops.pbp.sweep") < order.index("aebgpu.ops.devices")
