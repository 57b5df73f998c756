import stat
import subprocess
from pathlib import Path

from cortex_api.cli.files import open_atomic_output
from cortex_api.cli.output.sessions import print_answer
from cortex_api.cli.server import build_url
from cortex_worker.db.columns import Cipher
from cortex_worker.db.sqlite import Sqlite


def test_terminal_rendering_keeps_html_and_wide_table_cells(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    print_answer(f"Use List<Thing>.\n\n<div>Total</div>\n\n| a | b |\n|-|-|\n| {'#' * 90} | c |")
    output = capsys.readouterr().out

    assert "List<Thing>" in output and "Total" in output and output.count("#") == 90


def test_overwriting_a_file_preserves_its_mode(tmp_path):
    (path := tmp_path / "results.csv").touch(0o600)
    with open_atomic_output(path) as file:
        file.write("new")

    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_overwriting_a_symlink_writes_to_its_target(tmp_path):
    (link := tmp_path / "latest.csv").symlink_to(target := tmp_path / "results.csv")
    with open_atomic_output(link) as file:
        file.write("new")

    assert link.is_symlink() and target.read_text() == "new"


def test_an_ipv6_address_is_in_brackets():
    assert (build_url("::1", 80), build_url("localhost", 80)) == (
        "http://[::1]:80",
        "http://localhost:80",
    )


async def test_database_file_is_owner_only_and_ignored_by_git(tmp_path):
    await Sqlite(path := Path(tmp_path, "storage/cortex.db"), Cipher()).close()
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)

    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert b"storage" not in subprocess.check_output(["git", "status", "-s"], cwd=tmp_path)
