"""Read the labels from an embedding with a logistic regression, and from PCA on the same cells and folds."""

from collections.abc import Sequence

import numpy as np

from vae_eval.evaluate.baseline import baselines
from vae_eval.evaluate.beside_pca import OWN, record_beside_pca, undefined_beside_pca
from vae_eval.evaluate.context import Context
from vae_eval.evaluate.folds import Folds, make_folds
from vae_eval.evaluate.holdout import trained_on
from vae_eval.evaluate.targets import LABELS_TRAINED_ON, Targets, read_targets, why_no_labels
from vae_eval.kernels import threads
from vae_eval.metrics import classification
from vae_eval.metrics.jackknife import classification_scores
from vae_eval.metrics.logistic import Logistic, fit_logistic
from vae_eval.results import Result

SCORES = ("macro_f1", "accuracy")


def probe(
    context: Context,
    *,
    label_key: str | None = None,
    split_key: str | None = None,
    group_key: str | None = None,
    ood_key: str | None = None,
) -> Result:
    """Score the probe. Without labels or cells to score, every score is NaN with the reason.

    `ood_key` is a split that is read only for its `ood` cells, where the probe is to be cross-validated all the same.
    """
    result = Result("probe", {"use_rep": context.use_rep, "split_key": split_key, "group_key": group_key})
    if group_key is not None:
        context.labels(group_key)  # refused now, if at all, and not after the model's pass
    targets = read_targets(context, label_key, split_key or ood_key, result)
    if targets is None:
        return undefined_beside_pca(result, SCORES, why_no_labels(result))
    embedding = context.embedding
    folds = make_folds(context, targets, split_key, group_key)
    targets.report(result, int(folds.scored.sum()))
    result.params |= {
        "n_dimensions": embedding.values.shape[1],
        "n_folds": len(folds.numbers),
        "n_leaked": folds.leaked,
    }
    if obstacle := why_unscorable(targets, folds):
        return undefined_beside_pca(result, SCORES, obstacle)

    embeddings = {OWN: embedding, **baselines(context, fit_on=~targets.ood)}
    names, truth = targets.labels.names, targets.labels.codes[folds.scored]
    predicted = dict(zip(embeddings, predict([e.values for e in embeddings.values()], targets, folds), strict=True))
    weights = None if targets.drawn.whole else targets.drawn.weights[folds.scored]
    scores = {key: classification_scores(truth, found, len(names), weights) for key, found in predicted.items()}
    stronger = record_beside_pca(result, SCORES, scores, folds.groups)
    counts = {key: classification.confusion(truth, found, len(names), weights) for key, found in predicted.items()}
    sizes = counts[OWN].sum(axis=1)
    result.record("chance_macro_f1", 1 / np.count_nonzero(sizes))
    result.record("chance_accuracy", sizes.max() / sizes.sum())

    per_class = classification.per_class(counts[OWN], names)
    per_class["pca_f1"] = classification.f1_scores(counts[stronger]) if stronger else np.nan
    per_class["n_cells"] = targets.sizes(folds.scored)
    taking_part = targets.sizes(targets.usable) > 0
    table = classification.confusion_table(np.rint(counts[OWN]).astype(int), names)
    result.tables |= {"per_class": per_class[sizes > 0], "confusion": table.loc[taking_part, taking_part]}
    if weights is not None:
        result.notes["sampled"] = (
            f"The probe scored {len(truth):,} cells, with more than their share from any rare type or small batch. "
            "Its scores and confusion matrix are weighted to stand for all the cells."
        )
    if stronger:
        result.params["n_components"] = embeddings[stronger].values.shape[1]
        if result.params["n_components"] < result.params["n_dimensions"]:
            result.notes["components"] = (
                f"The PCA has only {result.params['n_components']} dimensions, the most that it can."
            )
    if split_key is not None and (record := trained_on(context)) is not None:
        if seen := int(record[0][context.cells][folds.scored].sum()):
            result.notes["seen"] = (
                f"{seen:,} 'test' cells are new to the probe only: the model trained on their counts."
            )
    return result


def why_unscorable(targets: Targets, folds: Folds) -> str:
    """Give the reason why these folds cannot be scored, if there is one."""
    if np.count_nonzero(targets.sizes(folds.scored)) > 1:
        return ""
    if np.count_nonzero(targets.sizes(folds.scored | targets.revealed)) > 1 and targets.revealed.any():
        return LABELS_TRAINED_ON
    return (
        f"Fewer than two classes of obs[{targets.key!r}] have cells both to train the probe and to test it. "
        "Pass more cells, or a split or groups that share their classes."
    )


def predict(embeddings: list[np.ndarray], targets: Targets, folds: Folds) -> list[np.ndarray]:
    """Predict the class of each scored cell from each embedding."""
    codes, numbers = targets.labels.codes, folds.numbers
    predicted = np.full((len(embeddings), len(codes)), -1)
    even, weights = targets.drawn.even_within(codes)
    thinning = np.ones(len(targets.labels.names))
    thinning[codes[folds.trainers]] = weights[folds.trainers]
    starts: Sequence[Logistic | None] = [None] * len(embeddings)

    def fit(job: tuple[int, int]) -> Logistic:
        place, number = job
        train, test = folds.trainers & even & (folds.fold != number), folds.scored & (folds.fold == number)
        model = fit_logistic(embeddings[place][train], codes[train], starts[place])
        predicted[place, test] = model.predict(embeddings[place][test], thinning)
        return model

    places = range(len(embeddings))
    starts = threads.run(fit, [(place, numbers[0]) for place in places], "Fitting the probe")
    threads.run(fit, [(place, number) for place in places for number in numbers[1:]], "Cross-validating the probe")
    return list(predicted[:, folds.scored])
