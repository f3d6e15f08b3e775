"""colo.toml: its errors, and its manual."""

import re
from pathlib import Path

import pytest

from slurm_colo.config import Settings, load_settings
from slurm_colo.config.faults import keys
from slurm_colo.model import ColoError

DOCS = Path(__file__).parents[3] / "docs/reference"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(content):
        (tmp_path / "colo.toml").write_bytes(content)
        return load_settings()

    monkeypatch.setenv("COLO_CONFIG", str(tmp_path / "colo.toml"))
    return load


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[dispatcher]\ntick = 1", r"dispatcher\.tick is not a setting.* dispatcher\.tick_s"),
        (b"[watcher]\npolicy = 'mean'", r"watcher\.policy .* placement\.policy"),
        (b"[histroy]", r"\[histroy\] .* \[history\]"),
        (b"keep_days = 1", r"keep_days is outside .* history\.keep_days"),
        (b"[access]\nshare_with = 'all'", r"access\.share_with .* anyone, account, user"),
        (b"[dispatcher]\nport = 0\nhots = 1", r"dispatcher\.port cannot be 0.*dispatcher\.host"),
        (b"[slurm]\npartition = colo", r"line 2.*quotes"),
        ("[slurm]".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_way_out(load, content, message):
    with pytest.raises(ColoError, match=rf"colo\.toml.*{message}"):
        load(content)


def test_a_file_from_notepad_is_read(load):
    assert load(b"\xef\xbb\xbf[dispatcher]\r\nport = 7\r\n").dispatcher.port == 7


def sections():
    parts = re.split(r"^## `\[(\w+)\]`\n", (DOCS / "settings.md").read_text(), flags=re.M)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("setting", keys(Settings))
def test_every_setting_is_documented(setting):
    section, _, key = setting.partition(".")
    assert f"| `{key}` |" in sections()[section]


def test_every_documented_setting_exists():
    rows = {name: re.findall(r"^\| `(\w+)`", text, re.M) for name, text in sections().items()}
    assert {f"{name}.{key}" for name in rows for key in rows[name]} <= set(keys(Settings))
