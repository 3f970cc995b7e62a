"""CatBoost with its defaults. It keeps its best iteration on the validation file.

Every feature that is not numeric is categorical, including lists and timestamps. The test AUC is
printed as JSON.
"""

import json

from catboost import CatBoostClassifier, Pool
from sklearn.metrics import roc_auc_score

from benchmarks.peers import arrays


def main() -> None:
    flags = arrays.create_parser(__doc__).parse_args()
    pools = []
    for path in (flags.data, *flags.measured):
        rows = arrays.read_csv(path).drop(columns=flags.ignore)
        labels = rows.pop(flags.label)
        names = [name for name in rows if name not in flags.numbers]
        rows[names] = rows[names].astype(str).fillna("")
        pools.append(Pool(rows, labels, cat_features=names))
    train, valid, test = pools
    model = CatBoostClassifier(verbose=False, allow_writing_files=False)
    model.fit(train, eval_set=valid)
    print(json.dumps({"auc": roc_auc_score(labels, model.predict_proba(test)[:, 1])}))


if __name__ == "__main__":
    main()
