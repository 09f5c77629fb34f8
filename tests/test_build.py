import re

import black
import pytest

from harness.plugin import FILE
from openwebui_context_filter.bundle import BuildError, bundle

BUILT = FILE.read_text(encoding="utf-8")


def test_the_committed_file_is_what_the_source_builds():
    assert bundle() == BUILT, "run ./run build"


def test_the_hosts_editor_would_not_reformat_it():
    assert black.format_str(BUILT, mode=black.Mode()) == BUILT


def test_the_host_finds_the_hooks_and_nothing_to_install(cf):
    header = BUILT.split('"""')[1]
    assert BUILT.startswith('"""\ntitle: Context Filter\n')
    assert "requirements" not in header
    assert [name for name in vars(cf.Filter) if name[0] != "_"] == [
        "Valves",
        "UserValves",
        "inlet",
        "request",
        "outlet",
    ]
    assert not hasattr(cf, "Pipe")
    assert cf.Filter.Valves.model_json_schema()["properties"]["summary_api_key"][
        "input"
    ] == {"type": "password"}


@pytest.mark.parametrize(
    ("second", "complaint"),
    [
        ("A = 2", "A is in one and two"),
        ("B = 1  # from configuration", "would rewrite"),
        ("from .two import B", "comes later"),
    ],
)
def test_the_build_refuses_what_would_break_in_the_host(tmp_path, second, complaint):
    (tmp_path / "one.py").write_text('"""One."""\nA = 1\n')
    (tmp_path / "two.py").write_text(f'"""Two."""\n{second}\n')
    with pytest.raises(BuildError, match=complaint):
        bundle(tmp_path, "one two")


def test_the_manual_lists_every_valve_with_its_default_and_every_reason(cf):
    docs = FILE.parent / "docs"
    rows = re.findall(
        r"^\| `(\w+)` \| (.*?) \|", (docs / "valves.md").read_text("utf-8"), re.M
    )
    defaults = {name: field.default for name, field in cf.Valves.model_fields.items()}
    written = {
        n: ", ".join(f"`{line}`" for line in str(v).splitlines()) or "empty"
        for n, v in defaults.items()
    }
    assert dict(rows) == written
    troubleshooting = (docs / "troubleshooting.md").read_text("utf-8")
    assert [
        reason for reason in cf.REASONS if f"`{reason}`" not in troubleshooting
    ] == []
