"""Thresholds of the perturbation checks."""

from vae_eval.protocol.rule import Rule

RULES: tuple[Rule, ...] = (
    Rule(
        "held_out_conditions",
        2,
        "decides",
        "Held-out conditions were not trained on",
        "The number of conditions that are called held out but have training cells. Predicting these is "
        "reconstruction, so none is allowed.",
        flag="leakage",
    ),
    Rule(
        "skill",
        2,
        "task",
        "Beats the simple baselines",
        "The share of the best baseline's squared error that the model removes, on held-out conditions with a "
        "detectable effect. The small margin covers the approximations in taking the baselines' own noise off their "
        "errors, and a gain below it would not repay the model.",
        "above",
        0.05,
        "no_better_than_baseline",
    ),
    Rule(
        "discrimination",
        2,
        "decides",
        "Tells perturbations apart",
        "The permutation p-value of the mean cosine discrimination, at the customary level. It stops one good "
        "average response from passing for every perturbation.",
        "below",
        0.05,
    ),
    Rule(
        "conditions_predicted",
        2,
        "decides",
        "Predicts every held-out condition",
        "The number of held-out conditions with an effect but no prediction. A pass on the others could be a pass "
        "on the easy ones.",
    ),
    Rule(
        "response_variety",
        2,
        "informs",
        "Responses differ between perturbations",
        "The variance of the predicted shifts between conditions, over that of the true ones. Below a tenth, and "
        "with discrimination at chance, the model gives one response for all.",
        "above",
        0.1,
        "mode_collapse",
    ),
    Rule(
        "de_genes",
        2,
        "informs",
        "Finds the genes that respond most",
        "The share of the true top genes that are among the predicted ones, with the right sign. Below a quarter, a "
        "list of genes to follow up would mostly mislead.",
        "above",
        0.25,
        "misses_de_genes",
    ),
    Rule(
        "de_genes_r2",
        2,
        "setting",
        "The shift is right overall",
        "The mean R² from which missing the top genes is a fault of its own, and not just one sign of a poor "
        "prediction.",
        "above",
        0.3,
    ),
    Rule(
        "interactions",
        2,
        "informs",
        "Predicts interactions in doubles",
        "The share of squared error that the model removes from the best multiple of that sum, with the same margin "
        "as skill.",
        "above",
        0.05,
    ),
)
