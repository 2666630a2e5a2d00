"""Objects with the attributes of a study, whose values a test sets."""

from types import SimpleNamespace

import pandas as pd


def make_study(effect, p_fwe, *, kind="model_use", classes=("control", "patient"), levels=None):
    """Return a study of one method, "m", whose importance and statistic follow ``effect``."""
    signed = next(iter(effect.values())) if isinstance(effect, dict) else effect
    importance = signed if kind == "association" else abs(signed)
    test = SimpleNamespace(
        kind=kind,
        observed=importance,
        statistic=10 * importance,
        p_values=p_fwe / 4,
        p_fdr=p_fwe / 2,
        p_fwe=p_fwe,
        n_permutations=999,
        levels=levels or {},
    )
    metrics = {"estimate": [0.8], "ci_low": [0.7], "ci_high": [0.9], "baseline": [0.5]}
    return SimpleNamespace(
        importance={"m": importance},
        signed_importance={"m": effect},
        effect=effect,
        classes=list(classes),
        tests={"m": test},
        titles={"m": "Method"},
        settings={},
        metric="balanced accuracy",
        metrics=pd.DataFrame(metrics, ["auc"]),
        chance=0.5,
        score_p=0.001,
        caution=None,
        deletion_curves=None,
        agreement=lambda: pd.DataFrame(1.0, ["m"], ["m"]),
        describe=lambda: "The Methods paragraph.",
        plot=lambda ax: ax.plot([0, 1]),
    )
