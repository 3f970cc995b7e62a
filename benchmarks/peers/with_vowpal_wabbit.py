"""Vowpal Wabbit's logistic regression, with 24 hash bits and otherwise its defaults: one pass.

Numbers are log-transformed, and every other feature is categorical. The test AUC is printed as
JSON.
"""

import json

import numpy as np
from sklearn.metrics import roc_auc_score
from vowpalwabbit import Workspace

from benchmarks.peers import arrays


def main() -> None:
    dataset = arrays.encode_dataset(arrays.create_parser(__doc__).parse_args())

    def format_features(row: int) -> str:
        numbers = [f"n{name}:{values[row]}" for name, values in dataset.numeric_values.items()]
        ids = [
            f"{feature}={index}"
            for feature, indices in enumerate(dataset.indices.values())
            for index in np.atleast_1d(indices[row])
            if index
        ]
        return "| " + " ".join(numbers + ids)

    workspace = Workspace("--loss_function logistic --bit_precision 24 --quiet")
    for row in range(dataset.file_ends[0]):
        workspace.learn(f"{2 * dataset.labels[row] - 1:.0f} {format_features(row)}")
    test_rows = range(*dataset.file_ends[-2:])
    scores = [workspace.predict(format_features(row)) for row in test_rows]
    print(json.dumps({"auc": roc_auc_score(dataset.labels[test_rows], scores)}))


if __name__ == "__main__":
    main()
