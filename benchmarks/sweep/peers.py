"""The peers, from the other benchmarks: where each is run, how it is checked, and the ratio to reach.

Each function takes a case and our result, and returns the peer's warm time and, by name, each of our scores with
the peer's value and the difference allowed.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import alignment, perturbation, scib
from benchmarks.sweep import inputs
from benchmarks.sweep.cases import SIZES, Case
from benchmarks.timing import best_of


class Peer(NamedTuple):
    """A peer, which is not run on the cases named in `too_slow`: it would take over a minute."""

    name: str
    run: Callable
    target: float | None
    too_slow: tuple[str, ...] = ()


def _beside(scores, expected):
    return {name: (float(scores[name]), float(value), allowed) for name, (value, allowed) in expected.items()}


@functools.cache
def _warm_scanpy():
    from benchmarks import by_hand

    by_hand.warm_up(inputs.counts(Case(SIZES[0])))


def _nmi_at_our_resolution(result, adata, embeddings):
    """Where our best resolution is not among the peer's five, have it cluster our cells at that one, untimed."""
    from benchmarks.probe import RESOLUTIONS, best_nmi
    from vae_eval.evaluate.setup.arguments import resolve

    table, cells, found = result.per_embedding, resolve(adata).cells, {}
    for name, rows in {"nmi": slice(1), "pca_nmi": slice(1, None)}.items():
        if resolutions := set(table["resolution"].iloc[rows]) - set(RESOLUTIONS):
            options = _codes(adata)[cells], result.params["n_scored"], resolutions
            found[name] = max(best_nmi(values[cells], *options) for values in embeddings()[rows])
    return found


def _codes(adata):
    return adata.obs["cell_type"].cat.codes.to_numpy()


@functools.cache
def _warm_by_hand():
    from benchmarks import by_hand

    by_hand.scores(*inputs.trained(Case(SIZES[0])))  # scvi-tools' sampling compiles kernels too


def _by_hand(case, verdict):
    from benchmarks import by_hand

    _warm_by_hand()
    adata, model = inputs.trained(case)
    seconds, expected = best_of(lambda: by_hand.scores(adata, model), 1)
    embeddings = functools.cache(lambda: [model.get_latent_representation(), *by_hand.pcas(adata, case.dims)])
    for name, again in _nmi_at_our_resolution(verdict.parts["cluster"], adata, embeddings).items():
        value, allowed = expected[f"cluster.{name}"]
        expected[f"cluster.{name}"] = max(value, again), allowed
    return seconds, _beside(verdict.scores, expected)


def _timed_beside_pca(adata, name, score):
    """Time the two PCAs, and `score(values, labels)` on them and on the latent. Also return all three."""
    from benchmarks import probe

    _warm_scanpy()
    making, embeddings = best_of(lambda: probe.embeddings(adata), 1)
    scoring, (own, *pcas) = best_of(lambda: [score(values, _codes(adata)) for values in embeddings], 1)
    return making + scoring, {name: own, f"pca_{name}": max(pcas)}, embeddings


def _scikit_learn(case, result):
    from benchmarks.probe import macro_f1

    score = functools.partial(macro_f1, n_folds=result.params["n_folds"])
    seconds, values, _ = _timed_beside_pca(inputs.counts(case), "macro_f1", score)
    return seconds, _beside(result.scores, {name: (value, 0.02) for name, value in values.items()})


def _scanpy(case, result):
    from benchmarks.probe import best_nmi

    adata, score = inputs.counts(case), functools.partial(best_nmi, n_clustered=result.params["n_scored"])
    seconds, values, embeddings = _timed_beside_pca(adata, "nmi", score)
    again = _nmi_at_our_resolution(result, adata, lambda: embeddings)
    return seconds, _beside(result.scores, {name: (max(v, again.get(name, 0)), 0.05) for name, v in values.items()})


def _scib_metrics(case, scores):
    adata = inputs.integrated(case)
    seconds, values = best_of(lambda: scib.theirs(adata, scib.faiss_neighbours), 2)  # jax compiles for each shape
    return seconds, _beside(scores, {name: (values[name], gap) for name, gap in scib.allowed_with_faiss().items()})


def _univi(case, result):
    seconds, values = alignment.univi(inputs.paired(case))
    return seconds, _beside(alignment.shared_scores(result), {name: (v, 2 / case.cells) for name, v in values.items()})


def _self_checking(timed):
    return lambda case, _: (timed(*inputs.screens(case)), {})


_LARGEST = str(SIZES[2])
_DENSE = (_LARGEST, "genes=30000")

PEERS = {
    "tl.gates": Peer("by hand", _by_hand, 8, (*_DENSE, "types=200")),
    "tl.probe": Peer("scikit-learn", _scikit_learn, None, _DENSE),
    "tl.cluster": Peer("scanpy", _scanpy, None, _DENSE),
    "tl.scib": Peer("scib-metrics", _scib_metrics, 10, (_LARGEST, "types=200")),
    "tl.perturb_response": Peer(
        "cell-eval", _self_checking(perturbation.time_cell_eval), 10, (*_DENSE, "perturbations=5000")
    ),
    "tl.align": Peer("UniVI", _univi, 15, (_LARGEST,)),
    "metrics.discrimination": Peer("cell-eval2", _self_checking(perturbation.time_cell_eval2), 2),
}
