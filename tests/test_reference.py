import ast

from scripts.generate_reference import REFERENCE_FILE, format_docstring, render_reference
from tests import tiny


def test_reference_page_is_current():
    assert REFERENCE_FILE.read_text(encoding="utf-8") == render_reference(), "Run `make reference`."


def test_docstring_sections_become_markdown():
    def add_offset(pixels):
        """Add an offset.

        Args:
            pixels: Shape `(N, 3)`,
                range: 0 to 1.

        Returns:
            The sum.
        """

    expected = "Add an offset.\n\n**Args:**\n\n- `pixels`: Shape `(N, 3)`, range: 0 to 1.\n\n**Returns:** The sum."
    assert format_docstring(add_offset) == expected


def test_public_functions_and_classes_have_docstrings():
    undocumented = [
        f"{file.relative_to(tiny.ROOT)}: {node.name}"
        for file in sorted((tiny.ROOT / "hf_roli").rglob("*.py"))
        for node in ast.parse(file.read_bytes()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert undocumented == []
