"""Evaluate a model on new rows, by slice or against another model, and report feature drift."""

import argparse
import json
from pathlib import Path

from pipeline.cli.flags import (
    add_json_flag,
    add_scoring_flags,
    add_temp_dir_flag,
    parse_keep_rate,
    resolve_scoring_flags,
)
from pipeline.common import command
from pipeline.common.errors import DriftError


def main() -> None:
    parser = argparse.ArgumentParser("python -m pipeline.evaluate", description=__doc__)
    add_scoring_flags(parser)
    parser.add_argument(
        "--negative-keep-rate",
        type=parse_keep_rate,
        default=1.0,
        metavar="R",
        help="the fraction of negatives that these files retain (default: 1)",
    )
    parser.add_argument(
        "--against", type=Path, metavar="DIR", help="another model, to compare on the same rows"
    )
    parser.add_argument(
        "--by",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="also slice the metrics by these columns, of the files or of a side table",
    )
    parser.add_argument("--report", type=Path, metavar="FILE", help="also write an HTML report")
    parser.add_argument(
        "--fail-on-drift",
        action="store_true",
        help="exit with 3 if a feature has a drift flag or fails a check",
    )
    add_temp_dir_flag(parser)
    add_json_flag(parser)
    flags = parser.parse_args()
    version, config, sources = resolve_scoring_flags(flags)

    from pipeline.export.model_version import ModelVersion

    against = ModelVersion.from_path(flags.against) if flags.against else None

    # These import TensorFlow, which takes seconds, so errors in the flags come first.
    from pipeline.evaluation.check_summary import join_findings
    from pipeline.evaluation.formatting import show_evaluation
    from pipeline.jobs.evaluate import EvaluationRequest, evaluate_model

    request = EvaluationRequest(version, against, flags.by, flags.negative_keep_rate)
    evaluation = evaluate_model(request, config, sources, flags.report, flags.temp_dir)
    if flags.json:
        print(json.dumps(evaluation.as_json()))
    else:
        show_evaluation(evaluation)
    if flags.fail_on_drift and (findings := evaluation.list_drift_findings()):
        raise DriftError(f"the rows differ from the training data: {join_findings(findings)}.")


if __name__ == "__main__":
    command.run_command(main)
