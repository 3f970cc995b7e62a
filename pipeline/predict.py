"""Score files with a model, and write one output row for each input row, in order."""

import argparse
from pathlib import Path

from pipeline.cli.flags import add_scoring_flags, resolve_scoring_flags
from pipeline.common import command
from pipeline.common.logging import get_logger

logger = get_logger("pipeline.predict")  # `__name__` is "__main__"


def main() -> None:
    parser = argparse.ArgumentParser("python -m pipeline.predict", description=__doc__)
    add_scoring_flags(parser)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the .csv or .parquet file to write"
    )
    parser.add_argument(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="COLUMN",
        help="input columns to copy to the output",
    )
    flags = parser.parse_args()
    version, config, sources = resolve_scoring_flags(flags)

    from pipeline.io.prediction_writer import validate_output_path, write_predictions

    validate_output_path(sources, flags.out)

    # This imports TensorFlow, which takes seconds, so errors in the flags come first.
    from pipeline.jobs.predict import load_predictor

    predictor = load_predictor(version, config, sources)
    row_count = write_predictions(
        predictor.predict_batch,
        predictor.schema,
        sources,
        flags.out,
        flags.keep,
        predictor.event_time,
    )
    logger.info(f"Wrote {row_count:,} scores to {flags.out}")


if __name__ == "__main__":
    command.run_command(main)
