"""The man pages and completion scripts, read by man and by the shells."""

import os
import shutil
import subprocess
import sysconfig

import pytest
from click.testing import CliRunner

from slurm_colo.cli import manual, status


@pytest.fixture(scope="module")
def share(tmp_path_factory):
    stage = tmp_path_factory.mktemp("stage")
    done = CliRunner().invoke(manual.command, ["/opt/colo"], env={"DESTDIR": str(stage)})
    assert done.exit_code == 0, done.output
    return stage / "opt/colo/share"


def output(*argv):
    if not shutil.which(argv[0]):
        pytest.skip(f"{argv[0]} is not installed")
    env = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    done = subprocess.run(argv, env=env, capture_output=True, text=True, check=True)
    assert not done.stderr
    return done.stdout


def test_every_page_formats_without_a_warning(share):
    pages = sorted(share.glob("man/man1/*.1"))
    assert {"colo", "colo-sbatch", "colo-history-import"} <= {page.stem for page in pages}
    text = output("groff", "-man", "-ww", "-Tutf8", "-P-cbou", *pages)
    for option in status.command.params:
        assert ", ".join(option.opts) in text


def test_bash_completes_commands_and_options(share):
    def complete(*words):
        script = f"""
            . "$0/bash-completion/completions/$1"
            COMP_WORDS=("$@") COMP_CWORD={len(words) - 1}
            _${{1//-/_}}_completion "$1"; echo "${{COMPREPLY[@]}}"
        """
        return output("bash", "-c", script, share, *words).split()

    assert complete("colo", "sandbox", "") == ["down", "up"]
    assert complete("colo-status", "--no") == ["--nodelist", "--noheader"]


def test_fish_completes(share):
    script = "source $argv/fish/vendor_completions.d/colo.fish; complete -C 'colo hist'"
    assert output("fish", "--no-config", "-c", script, share).startswith("history\t")


def test_removing_leaves_only_the_files_of_others(tmp_path):
    CliRunner().invoke(manual.command, [str(tmp_path)])
    other = tmp_path / "share/man/man1/colour.1"
    other.touch()
    assert CliRunner().invoke(manual.command, [str(tmp_path), "--remove"]).exit_code == 0
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [other]


def test_a_prefix_that_cannot_be_written_gets_advice(tmp_path):
    (tmp_path / "share").touch()
    assert "give a prefix" in str(CliRunner().invoke(manual.command, [str(tmp_path)]).exception)
