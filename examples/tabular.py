"""A tabular pipeline with no PyTorch: read a CSV file, build group-by features, train XGBoost, predict.

python examples/tabular.py --print-space > tabular.toml
tune --space tabular.toml --metric 'seconds: (\\S+)' -- python examples/tabular.py {frames} {sklearn}
"""

import importlib
import sys
import tempfile
import time
from importlib.util import find_spec

import numpy as np

FRAMES = {"pandas": "pandas", "modin": "modin.pandas"}
ROWS = 100_000


def print_space() -> None:
    """Modin and Intel's scikit-learn are searched where they are installed."""
    print('extends = "command"\n\n[settings]\nisa = "default"\nonednn_cache = "default"\nhuge_pages = false\n\n[args]')
    print("frames =", [name for name in FRAMES if find_spec(name)])
    print("sklearn =", ["stock", *(["intel"] if find_spec("sklearnex") else [])])


def pipeline(frames: str, sklearn: str) -> None:
    if sklearn == "intel":
        importlib.import_module("sklearnex").patch_sklearn()
    pd = importlib.import_module(FRAMES[frames])
    from sklearn.model_selection import train_test_split
    from xgboost import XGBClassifier

    random = np.random.default_rng(0)
    sales = np.column_stack(
        [random.integers(2000, size=ROWS), random.integers(50, size=ROWS), random.integers(500, size=ROWS)]
    )
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        np.savetxt(file.name, sales, fmt="%d", delimiter=",", header="customer,shop,amount", comments="")
        began = time.perf_counter()
        table = pd.read_csv(file.name)
    for key in ("customer", "shop"):
        for statistic in ("mean", "std", "max"):
            table[f"{key}_{statistic}"] = table.groupby(key)["amount"].transform(statistic)
    labels = (table["amount"] > table["customer_mean"]).to_numpy()
    train, test, train_labels, test_labels = train_test_split(table.to_numpy(), labels, random_state=0)
    predicted = XGBClassifier(n_estimators=60).fit(train, train_labels).predict(test)
    print(f"accuracy: {np.mean(predicted == test_labels):.3f}\nseconds: {time.perf_counter() - began:.4f}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--print-space"]:
        print_space()
    else:
        pipeline(*sys.argv[1:] or ("pandas", "stock"))
