"""The client calls whose responses the format 2 fixture stores."""

from pathlib import Path

import pandas as pd

FIXTURE_DIRECTORY = Path(__file__).parent
ROWS_FILE = FIXTURE_DIRECTORY / "rows.csv"
OUTPUT_NAMES = [
    "probability",
    "click",
    "purchase",
    "purchase_given_click",
    "order_value",
    "order_value_given_purchase",
    "score",
]


def query_signatures(client):
    """Return `{call: {output name: values}}` for each serving signature, called with `client`."""
    rows = pd.read_csv(ROWS_FILE)
    context = rows.drop(columns="ad_id").to_dict("records")[0]
    top_ids, top_outputs = client.top(context, k=5, exclude=["ad3"], output=OUTPUT_NAMES)
    return {
        "predict": client.predict(rows, output=OUTPUT_NAMES),
        "predict_without_optional_input": client.predict(
            rows.drop(columns="device"), output=OUTPUT_NAMES
        ),
        "rank": client.rank(context, rows[["ad_id"]], output=OUTPUT_NAMES),
        "top": top_outputs | {"ids": top_ids},
    }
