"""The one table of checks and thresholds, each with its reason."""

from vae_eval.protocol.rule import Rule

GATES = {0: "Can the run be trusted?", 1: "Is the model good on its own terms?", 2: "Is the latent useful?"}

# By the task that they judge, in the order in which they run.
TABLE: dict[str, tuple[Rule, ...]] = {
    "training": (
        Rule(
            "data_match", 0, "required", "The data match the model",
            "Genes are found by name, in the right layer, as raw counts where the model needs them. "
            "A mismatch is an error and not a verdict, since it says nothing about the model.",
        ),
        Rule(
            "model_runs", 0, "required", "The model gives finite results",
            "The share of a small sample of cells with a finite latent and likelihood. One NaN spoils every mean.",
            "above", 1.0,
        ),
        Rule(
            "loss_fell", 0, "decides", "The loss fell",
            "The fall from the first epoch to the last, as a share of the first. Sound runs fall by a third or more; "
            "the threshold only asks for more than noise.",
            "above", 0.001, "undertrained",
        ),
        Rule(
            "reconstruction_improved", 0, "decides", "Reconstruction improved",
            "The same for the reconstruction term, which can stand still while the KL term alone is driven down.",
            "above", 0.001, "undertrained",
        ),
        Rule(
            "loss_settled", 0, "decides", "The loss was no longer falling fast",
            "The loss's slope over the last fifth of the run, over its mean slope. A straight line has 1, "
            "and sound runs have under 0.2. A last fifth that gains under 2% counts as level.",
            "below", 0.5, "undertrained",
        ),
        Rule(
            "kl_off_floor", 0, "decides", "The KL did not collapse",
            "The final KL as a share of its peak, since histories differ in their units. Sound runs keep 40% or more "
            "after the warm-up, strongly regularised ones 15%, and collapsed ones under 1%.",
            "above", 0.02, "posterior_collapse",
        ),
        Rule(
            "kl_settling", 0, "informs", "The KL is settling",
            "The KL's change over the last fifth of the run, as a share of its level. Sound runs with a long "
            "warm-up still move by a tenth, so this only informs.",
            "below", 0.25,
        ),
        Rule(
            "kl_warmup", 0, "informs", "The KL warm-up finished",
            "The KL's weight in the last epoch, if it was still rising. scvi-tools warms up over 400 epochs, and by "
            "default runs fewer above 20,000 cells. Such a model mixes batches and generates cells less well.",
            "above", 0.9,
        ),
        Rule(
            "validation_tracks", 0, "decides", "Validation tracks training",
            "How far the validation loss has risen from its best, as a share of its level. Sound runs stay within "
            "1%. Milder overfitting is measured afresh in Gate 1.",
            "below", 0.05, "overfitting",
        ),
    ),
    "intrinsic": (
        Rule(
            "held_out_cells", 1, "decides", "The held-out cells are verified or vouched for",
            "An overfitted model looks sound on cells that it was trained on. So the record must cover all training, "
            "or the cells must fit worse than training cells, or the model must be too small to memorise. Otherwise "
            "there is no pass without trust_split=True.",
        ),
        Rule(
            "no_leakage", 1, "decides", "Held-out cells were not trained on",
            "The share of the cells marked 'test' that the model was trained on. They are never scored as held out; "
            "more than a stray duplicate shows that the split was made after training.",
            "below", 0.01, "leakage",
        ),
        Rule(
            "latent_used", 1, "required", "The latent carries information",
            "The KL of z in nats per cell. Telling two equal groups of cells apart takes 0.69, "
            "sound models use 4 to 20, and collapsed ones under 0.05.",
            "above", 0.5, "posterior_collapse",
        ),
        Rule(
            "active_units", 1, "required", "Latent dimensions are active",
            "The dimensions whose posterior mean has a variance over cells above 0.01. One is needed: "
            "a latent that is larger than the data need leaves the others idle at no harm.",
            "above", 1, "posterior_collapse",
        ),
        Rule(
            "held_out_gain", 1, "required", "It beats the model with no latent",
            "The nats per held-out cell by which reconstruction beats independent genes. Sound models gain tens; "
            "collapsed and barely trained ones lose.",
            "above", 0.0, "undertrained",
        ),
        Rule(
            "generalisation", 1, "decides", "Reconstruction generalises to held-out cells",
            "The gain on held-out cells over that on training cells. Sound models keep 0.45 to 0.95, and those "
            "trained long on few cells under 0.2. The raw gap misleads: cells differ by chance in depth.",
            "above", 0.25, "overfitting",
        ),
        Rule(
            "generalisation_warning", 1, "informs", "It has not begun to overfit",
            "The same share. Below this, stopping earlier usually gives a better model, though this one is usable.",
            "above", 0.4, "overfitting",
        ),
        Rule(
            "dispersion", 1, "decides", "The likelihood's variance is large enough",
            "The scatter of real cells around the decoder's mean, over that of its own draws; on training cells, "
            "so that overfitting plays no part. Negative binomial decoders have up to 1, Poisson ones 1.06 where "
            "they fit and 1.2 or more where they do not.",
            "below", 1.15, "dispersion_mismatch", use="generation",
        ),
        Rule(
            "generated_cells", 1, "required", "Generated cells look real",
            "The Fréchet distance of generated to held-out cells, from real against real (0) to cells with shuffled "
            "genes (1). Sound models lie at 0.15 to 0.4; barely trained ones, or those with no KL term, above 0.85.",
            "below", 0.7, "prior_mismatch", use="generation",
        ),
        Rule(
            "generated_variety", 1, "decides", "Generated cells span the real ones",
            "Recall, as a share of that between two samples of real cells. Sound models have 0.9 or more.",
            "above", 0.5, "mode_collapse", use="generation",
        ),
        Rule(
            "every_type_generated", 1, "informs", "Every cell type is generated",
            "For the worst served common type, its share of generated cells over its share of real ones. A type that "
            "was never trained on has under 0.1. Holes in a sound prior come close, so this only informs.",
            "above", 0.15, "mode_collapse", use="generation",
        ),
        Rule(
            "every_type_trained", 1, "informs", "Every cell type was trained on",
            "The common types among the held-out cells of which the data hold no training cell. Cells that fall "
            "between the known types can pass for such a type, so generated cells alone may not show the gap.",
            "below", 0, "mode_collapse", use="generation",
        ),
        Rule(
            "reconstructed_cells", 1, "setting", "Reconstructed cells look real",
            "The position of reconstructed cells on the scale of generated_cells. Sound decoders lie under 0.05 and "
            "barely trained ones above 0.45. It tells a poor decoder from a poor prior when choosing the flag.",
            "below", 0.35,
        ),
        Rule(
            "prior_misfit", 1, "setting", "Real cells lie where the prior expects",
            "How much less or more likely the prior finds real cells' latents than its own draws, in nats per "
            "dimension. Sound models have under 0.1. It tells a wrong prior from a missing type, for the flag.",
            "below", 0.2,
        ),
    ),
    "misfit": (
        Rule(
            "even_fit", 1, "informs", "No cell type or batch is explained badly",
            "The mean misfit of the worst cell type or batch, in standard deviations of the training cells. Its whole "
            "interval must lie beyond the threshold, and so must that of its excess over what the decoder expects, or "
            "a type would be named merely for expressing many genes. Types left out of training reach 1 to 2.5.",
            "below", 1.0,
        ),
    ),
    "probe": (
        Rule(
            "probe", 2, "task", "Tells cell types apart better than PCA",
            "Macro-F1 of a logistic regression on the latent, less that on the stronger PCA with as many dimensions. "
            "The task is won above this, or where both are near perfect. Down to the margin it is a tie.",
            "above", 0.0, "uninformative_latent", use="embedding",
        ),
        Rule(
            "probe_margin", 2, "setting", "Tells cell types apart no worse than PCA",
            "The gain in macro-F1 below which the probe fails. Plain and gene-scaled PCA of the same cells differ by "
            "about this much, so a smaller loss is no more than a choice of preprocessing. Types of under 20 cells "
            "cannot fail it by themselves.",
            "above", -0.03,
        ),
        Rule(
            "probe_near_perfect", 2, "setting", "Tells cell types apart almost perfectly",
            "The macro-F1 above which latent and PCA are both near perfect. What is left is mostly doublets and wrong "
            "labels, so there is no room to win.",
            "above", 0.95,
        ),
        Rule(
            "usual_pca", 2, "vetoes", "Keeps most of what 30 components hold",
            "Macro-F1 less that of the 30 components that users would take, since a small latent can beat a PCA as "
            "small and still lose whole cell types. It also fails if the estimate lies below the threshold and "
            "accuracy is surely lower.",
            "above", -0.15, "uninformative_latent", use="embedding",
        ),
        Rule(
            "labels_not_removed", 2, "decides", "The batch key does not encode the labels",
            "How well the model's batch predicts the labels, from 0 for no better than the commonest label to 1. "
            "It is asked only when the probe fails, to name the cause: correcting for such a batch removes the labels.",
            "below", 0.9, "overcorrection", use="embedding",
        ),
    ),
    "cluster": (
        Rule(
            "clustering", 2, "vetoes", "Clusters about as well as PCA",
            "NMI between clusters and labels, less that of the stronger PCA. Clusterings are unstable, and sound "
            "latents lie up to about 0.1 below PCA, so only a far larger loss decides.",
            "above", -0.15, "uninformative_latent", use="embedding",
        ),
    ),
    "mixing": (
        Rule(
            "batch_mixing", 2, "vetoes", "Mixes batches within cell types",
            "Close neighbours of the same cell type that come from another batch, as a share of what perfect mixing "
            "gives. Without labels, populations that the batches share in the PCA stand in for the types. "
            "On the tuning data, sound models that were given the batch reach 0.6 to 0.8, while PCA and models "
            "without it stay below 0.25. Below a third the flag is raised, and the gate fails unless the latent mixes "
            "clearly better than PCA. A single batch below a third raises the flag too.",
            "above", 1 / 3, "batch_effect", use="integration",
        ),
        Rule(
            "batch_groups", 2, "vetoes", "No group of batches stays apart from the rest",
            "The same share between the two groups of batches that mix least, where there are three or more. Batches "
            "that mix only inside their group would otherwise hide that. The threshold is the same. It only informs if "
            "the latent mixes the groups clearly better than PCA, or one has under a tenth of the cells.",
            "above", 1 / 3, "batch_effect", use="integration",
        ),
        Rule(
            "mixing_gain", 2, "earns", "Mixes batches clearly better than PCA",
            "That share less PCA's. On the tuning data, models without the batch gain up to 0.05 by smoothing alone, "
            "and sound models with it 0.45 or more.",
            "above", 0.15, use="integration",
        ),
        Rule(
            "label_conservation", 2, "vetoes", "Keeps cell types apart about as well as PCA",
            "Close neighbours of the same cell type, from 0 by chance to 1 and averaged over types, less the value "
            "for PCA. Blurring everything mixes batches perfectly, so mixing counts only together with this. Sound "
            "models lose at most 0.03 on the tuning data, and models that erase the types over 0.3.",
            "above", -0.15, "overcorrection", use="embedding",
        ),
    ),
    "molecules": (
        Rule(
            "neighbours", 2, "task", "Finds more alike neighbours than PCA",
            "How well a cell's 30 neighbours in its batch predict molecules that the encoder was not shown, less the "
            "same in the better PCA with as many dimensions, as a share of that. It needs no labels. The task is won "
            "above this, if also against 10 and 30 components. A smaller lead may be owed to a "
            "setting that the baseline lacks, so down to the margin it is a tie.",
            "above", 0.02, "uninformative_latent", use="embedding",
        ),
        Rule(
            "neighbours_margin", 2, "setting", "Finds neighbours no worse than PCA",
            "The lead below which that check fails. On the tuning data sound models lie above -0.05, and models that "
            "correct for the cell type below -0.2. A type or batch that lies this far behind limits a use. "
            "A tie needs the whole interval above twice this.",
            "above", -0.1,
        ),
        Rule(
            "usual_neighbours", 2, "vetoes", "Keeps most of 30 components' neighbours",
            "The same lead over the best of 10 and 30 components, since a small latent can match a PCA as small and "
            "still lose whole cell types. On the tuning data sound models lie above -0.08, and two dimensions at "
            "-0.09 to -0.15. With under 10 dimensions, a sure loss whose estimate lies below this raises the flag.",
            "above", -0.1, "uninformative_latent", use="embedding",
        ),
        Rule(
            "denoising", 2, "earns", "Denoises better than a PCA smoother",
            "How well the decoder predicts those molecules, less the best smoother over neighbours in a PCA, as a "
            "share of that, with the same small margin. A decoder that is surely worse limits the use of denoised "
            "values, and fails nothing.",
            "above", 0.02, use="denoising",
        ),
    ),
    "differential": (
        Rule(
            "fold_changes", 2, "informs", "Decoded fold changes hold in other cells",
            "Their Pearson r with the fold changes in held-out counts, less that of other cells' counts with the best "
            "shrinkage. On the tuning data sound models lie within 0.02 of that baseline.",
            "above", -0.03, use="differential_expression",
        ),
        Rule(
            "fold_changes_unfit", 2, "setting", "Decoded fold changes are of some use",
            "The same difference, below which the use is unfit, or limited for a cell type. Most latents of one "
            "dimension lie below it.",
            "above", -0.1,
        ),
        Rule(
            "false_calls", 2, "informs", "Called genes hold in other cells",
            "The share of the calls that held-out counts do not support. The threshold is the false discovery rate "
            "that the calls promise. A call of a gene that no cell has also limits the use.",
            "below", 0.05, use="differential_expression",
        ),
        Rule(
            "false_calls_unfit", 2, "setting", "Called genes are of some use",
            "The same share, above which the use is unfit: four times the promised rate.",
            "below", 0.2,
        ),
    ),
    "perturb_response": (
        Rule(
            "held_out_conditions", 2, "decides", "Held-out conditions were not trained on",
            "The number of conditions that are called held out but have training cells or sibling guides in training, "
            "or whose predictions copy the held-out cells. Predicting these is reconstruction, so none is allowed.",
            flag="leakage", use="perturbation",
        ),
        Rule(
            "skill", 2, "asked", "Beats the simple baselines",
            "The share of the best baseline's squared error that the model removes, on held-out conditions with a "
            "detectable effect, with every side's sampling noise taken off. A gain below the small margin would not "
            "repay the model.",
            "above", 0.05, "no_better_than_baseline", use="perturbation",
        ),
        Rule(
            "discrimination", 2, "decides", "Tells perturbations apart",
            "The permutation p-value of the mean cosine discrimination, at the customary level. It stops one good "
            "average response from passing for every perturbation.",
            "below", 0.05, use="perturbation",
        ),
        Rule(
            "conditions_predicted", 2, "decides", "Predicts every held-out condition",
            "The number of held-out conditions with an effect but no prediction. A pass on the others could be a pass "
            "on the easy ones.",
            use="perturbation",
        ),
        Rule(
            "genes_predicted", 2, "decides", "Predicts the genes that respond",
            "The share of the held-out conditions' squared shifts, net of noise, that lies in predicted genes. With "
            "over a fifth missing, a pass could be a pass on the easy genes, and the verdict is inconclusive.",
            "above", 0.8, use="perturbation",
        ),
        Rule(
            "response_variety", 2, "informs", "Responses differ between perturbations",
            "The variance of the predicted shifts between conditions, over that of the true ones. Below a tenth, and "
            "with discrimination at chance, the model gives one response for all.",
            "above", 0.1, "mode_collapse", use="perturbation",
        ),
        Rule(
            "de_genes", 2, "informs", "Finds the genes that respond most",
            "The share of the true top genes that are among the predicted ones, with the right sign. Below a quarter, "
            "a list of genes to follow up would mostly mislead.",
            "above", 0.25, "misses_de_genes", use="perturbation",
        ),
        Rule(
            "de_genes_r2", 2, "setting", "The shift is right overall",
            "The mean R² from which missing the top genes is a fault of its own, and not just one sign of a poor "
            "prediction.",
            "above", 0.3,
        ),
        Rule(
            "interactions", 2, "informs", "Predicts interactions in doubles",
            "The share of squared error that the model removes from the best multiple of the sum of the singles, or "
            "from a denoised sum, with the same margin as skill.",
            "above", 0.05, use="perturbation",
        ),
    ),
    "mapping": (
        Rule(
            "query_explained", 2, "asked", "The reference explains the query",
            "The share of query cells that are marked novel. A complete reference leaves up to 5% of a query from its "
            "own study marked, and this is twice that.",
            "below", 0.1, "reference_mismatch", use="mapping",
        ),
        Rule(
            "populations_explained", 2, "decides", "It explains every population",
            "The clusters of novel cells that chance does not explain: those with 1% of the query, or in which ten "
            "cells and a quarter of all have a novelty over 1.25.",
            "below", 0.0, "reference_mismatch", use="mapping",
        ),
        Rule(
            "samples_explained", 2, "decides", "It explains every sample",
            "The share of novel cells in the worst sample, which fails only if its whole interval is too high.",
            "below", 0.1, "reference_mismatch", use="mapping",
        ),
        Rule(
            "query_placed", 2, "decides", "Query cells lie among their like",
            "The share of the cells that are not novel whose reference neighbours in the embedding differ from those "
            "in expression. Sound mappings have a tenth at most, and shuffled ones about half or more.",
            "below", 0.25, use="mapping",
        ),
        Rule(
            "confident_labels", 2, "decides", "Confident labels are right",
            "The share of the labels with a confidence of 0.9 that agree with the query's own, if it has any.",
            "above", 0.85, use="mapping",
        ),
        Rule(
            "genes_measured", 2, "informs", "The query has the reference's genes",
            "The share of genes that are zero in the whole query, although ten of its cells should show them. "
            "A few, such as those of one sex, can be absent by nature.",
            "below", 0.01, "padded_genes", use="mapping",
        ),
    ),
    "align": (
        Rule(
            "alignment", 2, "asked", "Matches cells across modalities better than CCA",
            "FOSCTTM of CCA, fitted on the training cells with as many dimensions, less that of the model. A model "
            "that cannot beat a linear map ties with it, unless both are near perfect or it transfers labels better.",
            "above", 0.0, "no_better_than_baseline", use="alignment",
        ),
        Rule(
            "alignment_margin", 2, "setting", "Matches cells no worse than CCA",
            "The gain in FOSCTTM below which alignment fails: a tenth of the way from perfect to chance. CCA is "
            "fitted for matching alone, so a generative model may give a little away.",
            "above", -0.05,
        ),
        Rule(
            "alignment_near_perfect", 2, "setting", "Matches cells almost perfectly",
            "The FOSCTTM below which the model is near perfect: the partner is on average among the nearest 2% of "
            "cells, which leaves CCA no room to be clearly better.",
            "below", 0.02,
        ),
        Rule(
            "alignment_chance", 2, "setting", "Matches cells better than chance",
            "The FOSCTTM above which the modalities count as not aligned, whatever CCA reaches. Chance is 0.5, and "
            "this is a tenth of the way from there to perfect.",
            "below", 0.45,
        ),
        Rule(
            "cross_prediction", 2, "informs", "Predicts one modality from another as well as the cell type does",
            "The share of the squared error of the cell type's mean that the model's prediction removes. That "
            "baseline is told each cell's true type, so only an error that is a tenth larger is remarked on.",
            "above", -0.1, use="alignment",
        ),
    ),
}  # fmt: skip

RULES = {rule.name: rule for rules in TABLE.values() for rule in rules}
