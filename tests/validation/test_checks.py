import re

from pipeline.common.checks import Check
from pipeline.config.sections import ValidationSettings
from tests.logs import REPOSITORY_ROOT


def test_one_table_lists_every_check_with_its_default_threshold():
    page = (REPOSITORY_ROOT / "docs/reference/gate.md").read_text()
    table = page.partition("## The checks")[2].partition("\n## ")[0]
    thresholds = {}
    for names, threshold in re.findall(r"^\| (`.*?`) \| ?([\d.]*) \|", table, re.MULTILINE):
        thresholds |= dict.fromkeys(re.findall(r"\w+", names), threshold and float(threshold))
    assert thresholds == dict.fromkeys(Check, "") | ValidationSettings().model_dump()
