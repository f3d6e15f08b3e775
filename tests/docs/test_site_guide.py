"""`make test-site` is not in CI, so this checks that it still finds its commands in the guides."""

import re
import runpy
from pathlib import Path

SITE = Path(__file__).parents[1] / "site"


def test_each_step_of_the_site_test_is_one_block_of_the_guides():
    block = runpy.run_path(str(SITE / "guide.py"))["block"]
    source = (SITE / "run.py").read_text() + (SITE / "stages.py").read_text()
    steps = re.findall(r'(?:guide\.block\(|follow\(site, )"(.*?)"', source)
    assert steps
    for words in steps:
        assert words in block(words)
