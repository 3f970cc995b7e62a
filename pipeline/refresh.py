"""Publish the live weights with new side tables or counters, through the gate, without training."""

import argparse
import json

from pipeline.cli.flags import (
    add_json_flag,
    add_publishing_flags,
    add_table_flag,
    add_temp_dir_flag,
    group_table_files,
)
from pipeline.cli.rejection import report_rejection
from pipeline.common import command


def main() -> None:
    parser = argparse.ArgumentParser("python -m pipeline.refresh", description=__doc__)
    add_table_flag(parser)
    parser.add_argument(
        "--log",
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="labelled rows to add to the counters; those that were counted before are skipped",
    )
    add_publishing_flags(parser)
    add_temp_dir_flag(parser)
    add_json_flag(parser)
    flags = parser.parse_args()
    if not (flags.table or flags.log):
        parser.error("one of --table and --log is required")

    from pipeline.evaluation.summary import show_published
    from pipeline.jobs.options import RunOptions, parse_accepted_checks
    from pipeline.jobs.refresh import refresh_tables

    options = RunOptions(
        export_dir=flags.export_dir,
        temp_dir=flags.temp_dir,
        force=flags.force,
        keep_versions=flags.keep_versions,
        stage=flags.stage,
        accept=parse_accepted_checks(flags.accept),
    )
    with report_rejection(flags.json):
        published = refresh_tables(group_table_files(flags), options, flags.log)
    if flags.json:
        print(json.dumps(published.to_json(flags.stage)))
    elif published.is_new:
        show_published(published.version, published.path, flags.export_dir)


if __name__ == "__main__":
    command.run_command(main)
