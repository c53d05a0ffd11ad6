"""The main scores of each tool: what they are called, which way is better, and which values they can take."""

import math
from enum import StrEnum
from typing import Literal, NamedTuple

Direction = Literal["higher", "lower", "nearer 0", "nearer 1", ""]


class Score(NamedTuple):
    """One score's key in `Result.scores`, its title for plots, its better direction ("" for neither) and its range."""

    name: str
    title: str
    better: Direction = "higher"
    low: float = 0.0
    high: float = 1.0

    def gain(self) -> Score:
        """Return the record of this score minus its baseline's."""
        return Score(f"{self.name}_gain", f"{self.title} minus PCA's", self.better, -1.0)


class Standing(StrEnum):
    """Where a candidate stands in a comparison by one score or by all. The values are stored."""

    BEST = "best"
    NARROWLY_BEST = "best, but not clearly"
    BALANCED = "best on balance"
    TRADE_OFF = "trade-off"
    TIED = "cannot be told apart from the best"
    WORSE = "worse"
    LOST = "loses structure"
    ALONE = "no rival"
    NOT_COMPARABLE = "not comparable"
    UNDEFINED = "undefined"
    UNTESTED = "no interval"
    CEILING = "ceiling"


BEST = [Standing.BEST, Standing.NARROWLY_BEST]


def _unbounded(name: str, title: str, better: Direction, low: float = -math.inf) -> Score:
    return Score(name, title, better, low, math.inf)


def by_name(*scores: Score) -> dict[str, Score]:
    """Index scores by their names, in the given order."""
    return {score.name: score for score in scores}


TRAINING = by_name(
    Score("finite_share", "Share of cells with finite outputs"),
    _unbounded("loss_fall", "Fall in the loss", ""),
    _unbounded("reconstruction_fall", "Fall in the reconstruction error", ""),
    _unbounded("late_slope", "Final slope of the loss, relative to its mean slope", ""),
    Score("kl_of_peak", "Final KL as a share of its peak", ""),
    _unbounded("kl_change", "Late change in the KL", "", 0),
    _unbounded("validation_rebound", "Rise in the validation loss from its best", "", 0),
)
GENERATED = by_name(
    Score("mean_r", "Correlation of gene means", low=-1),
    Score("variance_r", "Correlation of gene variances", low=-1),
    Score("zeros_r", "Correlation of the genes' shares of zeros", low=-1),
    _unbounded("trend_error", "Error of the mean-variance trend", "lower", 0),
    _unbounded("mmd", "MMD", "lower"),
    _unbounded("frechet", "Fréchet distance", "lower", 0),
    Score("precision", "Precision"),
    Score("recall", "Recall"),
    Score("coverage", "Coverage"),
)
INTRINSIC = by_name(
    _unbounded("active_units", "Active latent dimensions", "higher", 0),
    _unbounded("nll_train", "Training NLL (nats per cell)", "lower"),
    _unbounded("gain_train", "Training gain over the null model (nats per cell)", "higher"),
    _unbounded("nll_test", "Held-out NLL (nats per cell)", "lower"),
    _unbounded("nll_null", "Held-out NLL of the null model (nats per cell)", ""),
    _unbounded("gain_test", "Held-out gain over the null model (nats per cell)", "higher"),
    _unbounded("kl", "KL (nats per cell)", "", 0),
    _unbounded("elbo", "ELBO (nats per cell)", "higher"),
    _unbounded("iwae", "IWAE bound (nats per cell)", "higher"),
    _unbounded("gain_kept", "Held-out gain as a share of the training gain", "higher"),
    _unbounded("dispersion", "Observed over modelled variance", "nearer 1", 0),
    *GENERATED.values(),
    _unbounded("frechet_position", "Fréchet distance, from real (0) to shuffled (1) cells", "lower"),
    _unbounded("rarest_label_share", "Generated over real frequency of the scarcest type", "higher", 0),
)
PROBE = by_name(Score("macro_f1", "Macro-F1"), Score("accuracy", "Accuracy"))
CLUSTER = by_name(Score("nmi", "NMI"), Score("ari", "ARI"))
MIXING = by_name(
    Score("kbet_rejection", "kBET rejection rate", "lower"),
    Score("local_silhouette", "Local batch silhouette", "nearer 0", -1),
    Score("ilisi", "iLISI"),
)
MIXING_BY_LABEL = by_name(
    Score("mean_kbet_rejection", "kBET rejection rate within labels", "lower"),
    Score("mean_local_silhouette", "Local batch silhouette within labels", "nearer 0", -1),
    Score("within_label_mixing", "Batch mixing within labels"),
    Score("label_conservation", "Label conservation", low=-1),
)
MOLECULES = by_name(
    _unbounded("decoder_gain", "Gain of the decoder (nats per withheld molecule)", "higher"),
    _unbounded("pca_gain", "Gain of the best PCA smoother", ""),
    _unbounded("decoder_advantage", "Lead of the decoder, as a share of the smoother's gain", "higher"),
    _unbounded("latent_advantage", "Lead of the latent's neighbours over those in a PCA of equal size", "higher"),
    _unbounded("pca30_latent_advantage", "Their lead over those in up to 30 components", "higher"),
)
MISFIT = by_name(
    Score("outlier_share", "Share of cells with a misfit above 3", "lower"),
    _unbounded("worst_label_misfit", "Misfit of the worst cell type", "lower"),
    _unbounded("worst_batch_misfit", "Misfit of the worst batch", "lower"),
    _unbounded("held_out_gap", "Misfit taken off the cells that were not trained on", "lower"),
    Score("depth_correlation", "Rank correlation of misfit with depth", "nearer 0", -1),
)
SCIB_BIO = by_name(
    Score("isolated_labels", "Isolated labels"),
    Score("kmeans_nmi", "k-means NMI"),
    Score("kmeans_ari", "k-means ARI", low=-1),
    Score("silhouette_label", "Label silhouette"),
    Score("clisi", "cLISI"),
)
SCIB_BATCH = by_name(
    Score("bras", "BRAS"),
    MIXING["ilisi"],
    Score("kbet_per_label", "kBET acceptance rate"),
    Score("graph_connectivity", "Graph connectivity"),
    Score("pcr_comparison", "PCR comparison"),
)
SCIB_BIO_WEIGHT = 0.6  # in the total
SCIB = by_name(
    *SCIB_BIO.values(),
    *SCIB_BATCH.values(),
    Score("bio_conservation", "Bio conservation"),
    Score("batch_correction", "Batch correction"),
    Score("total", "Total"),
)
RESPONSE = by_name(
    Score("r2", "R² of the shift", low=-math.inf),
    Score("pearson", "Pearson r of the shift", low=-1),
    Score("top_de_overlap", "Overlap of the top DE genes"),
    Score("top_de_jaccard", "Jaccard index of the top DE genes"),
    Score("discrimination", "Discrimination"),
    Score("skill", "Skill against the best baseline", low=-math.inf),
    Score("centred_pearson", "Pearson r from the perturbed mean", low=-1),
    _unbounded("weighted_mse", "Weighted MSE", "lower", 0),
    Score("weighted_r2", "Weighted R²", low=-math.inf),
    Score("expression_r2", "R² of mean expression"),
    Score("top_expression_r2", "R² of mean expression, top 100 DE genes"),
    _unbounded("energy_distance", "Energy distance", "lower"),
    Score("interaction_skill", "Skill against the additive model", low=-math.inf),
    Score("interaction_pearson", "Pearson r of the interaction", low=-1),
    Score("synergy_auroc", "AUROC for synergy"),
    Score("suppression_auroc", "AUROC for suppression"),
)
VCC = by_name(
    Score("vcc.pds_cosine", "Perturbation discrimination score"),
    _unbounded("vcc.expr_mse_unbiased_capped_norm", "Normalised unbiased MSE", "lower"),
    Score("vcc.de_wilcoxon_direction_fidelity_yield_raw", "DE direction fidelity and yield"),
    Score("vcc.de_wilcoxon_direction_reach_raw", "DE direction reach"),
    Score("vcc.de_wilcoxon_sig_jaccard", "Jaccard index of the DE genes"),
    _unbounded("vcc.de_wilcoxon_lfc_nmae", "Normalised MAE of log fold changes", "lower", 0),
    _unbounded("vcc.total", "Virtual Cell Challenge total", "higher"),
)
CROSS_PREDICTION = by_name(
    _unbounded("prediction_mse", "Mean squared error", "lower", 0),
    Score("prediction_pearson", "Mean Pearson r per feature", low=-1),
    Score("type_mean_r", "Correlation of cell-type means", low=-1),
)
DIFFERENTIAL = by_name(
    Score("lfc_pearson", "Pearson r of log fold changes", low=-1),
    Score("lfc_pearson_gain", "Pearson r of log fold changes minus the baseline's", low=-2, high=2),
    _unbounded("lfc_slope", "Decoded over counted fold changes", "nearer 1"),
    _unbounded("n_calls", "Calls", "", 0),
    Score("false_call_rate", "Share of false calls", "lower"),
    _unbounded("n_no_count_genes", "Called genes without counts", "lower", 0),
    _unbounded("n_null_calls", "Calls between random halves of a group", "lower", 0),
    Score("marker_f1", "F1 of the top markers"),
    Score("cell_cv_pearson", "Pearson r of the cells' coefficients of variation", low=-1),
    Score("gene_cv_pearson", "Pearson r of the genes' coefficients of variation", low=-1),
)
_PREDICTED_LABELS: tuple[tuple[str, str, Direction], ...] = (
    ("accuracy", "Accuracy", "higher"),
    ("macro_f1", "Macro-F1", "higher"),
    ("confident_accuracy", "Accuracy at a confidence of 0.9", "higher"),
    ("calibration_error", "Calibration error", "lower"),
)
MAPPING = by_name(
    Score("novel_share", "Share of novel query cells", "lower"),
    Score("misplaced_share", "Share of the others that are misplaced", "lower"),
    Score("confident_share", "Share of labels with a confidence of 0.9"),
    *(
        Score(prefix + name, title + owner, better)
        for prefix, owner in (("", " of transferred labels"), ("classifier_", " of the model's classifier"))
        for name, title, better in _PREDICTED_LABELS
    ),
)
_ONLY_COMPARED = by_name(
    _unbounded("structure_kept", "Structure within batches, as a share of PCA's", "higher"),
    _unbounded("linear_structure_kept", "Linear structure within batches, as a share of PCA's", "higher"),
    _unbounded("robust_iwae", "IWAE bound, worst cells capped (nats per cell)", "higher"),
)
COMPARED = INTRINSIC | MOLECULES | _ONLY_COMPARED | PROBE | CLUSTER | MIXING | MIXING_BY_LABEL | RESPONSE | VCC


def alignment(recall_ks: tuple[int, ...]) -> dict[str, Score]:
    """Return the scores of alignment, whose recalls depend on the call."""
    matching = [Score("foscttm", "FOSCTTM", "lower"), *(Score(f"recall_at_{k}", f"Recall@{k}") for k in recall_ks)]
    return by_name(
        *matching,
        *(Score(f"within_type_{score.name}", f"{score.title} within cell types", score.better) for score in matching),
        Score("modality_mixing", "Modality mixing", ""),
        Score("modality_entropy", "Modality entropy"),
        Score("label_transfer_accuracy", "Label transfer accuracy"),
        Score("worst_direction_macro_f1", "Label transfer macro-F1, worst direction"),
    )
