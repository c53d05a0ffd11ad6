"""What many cores and a GPU add. Each part makes its own data and models, and survives the failure of another.

python -m benchmarks.many_cores [verdict] [scib] [million] [all_pairs] [cvae] [steps]

Without a GPU the parts that need one run on the CPU, which only shows that they work.
"""

import argparse
import contextlib
import functools
import logging
import sys
import time
import traceback
import warnings

import anndata as ad
import joblib
import numpy as np
import pandas as pd
import scvi
import torch
from scipy import sparse

import vae_eval as ve
from benchmarks.timing import best_of
from vae_eval._call import one_call
from vae_eval.kernels.neighbors import nearest
from vae_eval.kernels.ranks import rank_counts
from vae_eval.metrics.integration.cells import members_of
from vae_eval.metrics.integration.silhouettes import silhouettes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CORES = joblib.cpu_count()
N_GENES, N_TYPES, N_BATCHES = 1200, 20, 8
TILE_VALUES = 2**29 if DEVICE == "cuda" else 2**22
STEPS = {
    "gates", "resolve", "_refuse_early", "training", "intrinsic", "_sample", "verify", "near_duplicates",
    "record_likelihoods", "held_out_likelihood", "compare_cells", "record_dispersion", "probe", "cluster",
    "capped_mixing", "batched_cells", "latent_means", "baselines", "fit_pcas", "_have_sharp_borders", "_predict",
    "molecules", "denoise", "principal_components", "differential", "misfit", "conclude", "store_result", "scib",
    "best_leiden",
}  # fmt: skip


def annotations(types, batches):
    """Return an `obs` table with these codes."""
    names = [f"kind {code}" for code in range(N_TYPES)]
    columns = {"cell_type": pd.Categorical.from_codes(types, names), "batch": pd.Categorical(batches)}
    return pd.DataFrame(columns, [f"cell{i}" for i in range(len(types))])


@functools.cache
def atlas(n_cells):
    """Draw independent cells of 20 types in 8 batches, and train scVI on them for a few steps."""
    torch.manual_seed(0)
    types, batches = torch.randint(N_TYPES, (n_cells,)), torch.randint(N_BATCHES, (n_cells,))
    shapes = (1, 1.2), (N_TYPES, 0.6), (N_BATCHES, 0.3), (3, 0.2)
    base, by_type, by_batch, by_state = (scale * torch.randn(n, N_GENES).to(DEVICE) for n, scale in shapes)
    blocks = []
    for rows in torch.arange(n_cells).split(20_000):
        states = torch.randn(len(rows), 3, device=DEVICE)
        shares = (base + by_type[types[rows]] + by_batch[batches[rows]] + states @ by_state).softmax(dim=1)
        counts = torch.poisson(400 * shares * (0.4 * torch.randn_like(shares)).exp()).to_sparse_csr().cpu()
        arrays = counts.values(), counts.col_indices().int(), counts.crow_indices().int()
        blocks.append(sparse.csr_matrix(tuple(array.numpy() for array in arrays), counts.shape))
    adata = ad.AnnData(sparse.vstack(blocks, "csr"), annotations(types.numpy(), batches.numpy()))
    scvi.model.SCVI.setup_anndata(adata, batch_key="batch")
    model = scvi.model.SCVI(adata, gene_likelihood="nb")
    plan = {"n_epochs_kl_warmup": 1, "lr": 0.01}
    model.train(2, limit_train_batches=120, plan_kwargs=plan, enable_progress_bar=False, enable_model_summary=False)
    return adata, model


def blobs(n_cells, spread):
    """Return 30-dimensional points of types whose centres lie `spread` apart, with the types and batches."""
    rng = np.random.default_rng(0)
    types, batches = rng.integers(N_TYPES, size=n_cells), rng.integers(N_BATCHES, size=n_cells)
    points = rng.normal(0, spread, (N_TYPES, 30))[types] + rng.normal(0, 0.2, (N_BATCHES, 30))[batches]
    return (points + rng.normal(size=points.shape)).astype(np.float32), types, batches


@functools.cache
def embedded(n_cells):
    """Return an AnnData with an embedding before and after integration."""
    points, types, batches = blobs(n_cells, 1.0)
    adata = ad.AnnData(obs=annotations(types, batches))
    adata.obsm["latent"], adata.obsm["before"] = points, points + np.float32(0.3) * np.eye(30, dtype="f4")[batches]
    return adata


def judge(n_cells, device):
    """Run the default verdict to its end, with the model on this device."""
    adata, model = atlas(n_cells)
    model.to_device(device)
    return ve.tl.gates(adata, model, stop_early=False)


def benchmark(n_cells):
    """Run the scIB suite."""
    return ve.tl.scib(embedded(n_cells), use_rep="latent", unintegrated_rep="before", label_key="cell_type")


def timed(work, n_threads, repeats=1):
    """Return the best time on this many threads, the cores that were busy on average, and the result."""
    ve.settings.n_threads, cpu, start = n_threads, time.process_time(), time.perf_counter()
    try:
        seconds, result = best_of(work, repeats)
    finally:
        ve.settings.n_threads = None
    return seconds, (time.process_time() - cpu) / (time.perf_counter() - start), result


def scaling(task, work):
    """Print the times on two threads and on all. On two, whatever keeps one core idle is the serial share."""
    first = timed(work, CORES)[0]
    many, busy, result = timed(work, CORES, 2)
    two, busy_of_two, expected = timed(work, 2)
    print(
        f"{task}: {two:.2f} s on 2 threads ({max(0, 2 - busy_of_two):.0%} of it on one), {many:.2f} s on {CORES} "
        f"({busy:.1f} cores busy; first call {first:.1f} s), {two / many:.1f}x. "
        f"The scores differ by at most {(result.scores - expected.scores).abs().max():.1g}."
    )
    pd.testing.assert_series_equal(result.scores, expected.scores, rtol=1e-4, atol=1e-4)


def verdict(scale):
    """Time the verdict on 200,000 cells, with the model on the CPU."""
    atlas(n_cells := 200_000 // scale)
    scaling(f"tl.gates, {n_cells:,} cells", lambda: judge(n_cells, "cpu"))


def scib(scale):
    """Time the scIB suite on 200,000 cells."""
    embedded(n_cells := 200_000 // scale)
    scaling(f"tl.scib, {n_cells:,} cells", lambda: benchmark(n_cells))


def million(scale):
    """Time the verdict against the latent alone on the device, and compare its scores with the CPU's."""
    adata, model = atlas(n_cells := 1_000_000 // scale)
    on_cpu, _, expected = timed(lambda: judge(n_cells, "cpu"), CORES)
    ours, busy, found = timed(lambda: judge(n_cells, DEVICE), CORES, 2)
    theirs = best_of(lambda: model.get_latent_representation(batch_size=4096), 2)[0]
    print(
        f"tl.gates, {adata.n_obs:,} cells: {ours:.2f} s on {DEVICE} ({busy:.1f} cores busy) and {on_cpu:.2f} s on the "
        f"CPU; get_latent_representation {theirs:.2f} s on {DEVICE}, {theirs / ours:.2f}x"
    )
    timeline(lambda: judge(n_cells, DEVICE))
    names = ["intrinsic.nll_test", "intrinsic.iwae", "probe.macro_f1", "mixing.within_label_mixing"]
    np.testing.assert_allclose(found.scores[names], expected.scores[names], rtol=5e-3)


def tiles(rows, columns):
    """Yield squared distances by matrix products on the device, a band of rows at a time."""
    rows, columns = (torch.from_numpy(points - columns.mean(axis=0)).to(DEVICE) for points in (rows, columns))
    lengths = columns.square().sum(dim=1)
    for band in torch.arange(len(rows), device=DEVICE).split(max(1, TILE_VALUES // len(columns))):
        yield band, torch.addmm(lengths, rows[band], columns.T, alpha=-2).add_(rows[band].square().sum(1, keepdim=True))


def torch_neighbors(points, *_):
    """Return the distance to each point's 90th neighbour."""
    return torch.cat([tile.topk(91, largest=False).values[:, -1] for _, tile in tiles(points, points)]).sqrt().cpu()


def torch_silhouettes(points, types, _):
    """Return each point's silhouette."""
    members = torch.eye(N_TYPES, device=DEVICE)[types]
    sums = torch.cat([tile.clamp_(min=0).sqrt_() @ members for _, tile in tiles(points, points)])
    means = sums / (members.sum(dim=0) - members)
    within, between = means[members > 0], means.masked_fill(members > 0, torch.inf).amin(dim=1)
    return ((between - within) / torch.maximum(within, between)).cpu()


def torch_ranks(points, _, partners):
    """Return the share of points that are closer than the partner, as the mean of both directions."""
    limits = torch.from_numpy(np.square(points - partners).sum(axis=1) * np.float32(1 - 1e-5)).to(DEVICE)
    closer = torch.zeros(len(points), dtype=torch.int64, device=DEVICE)
    for band, tile in tiles(points, partners):
        closer[band] += (tile < limits[band, None]).sum(dim=1)
        closer += (tile < limits).sum(dim=0)
    return (closer / (2 * len(points))).cpu()


ALL_PAIRS = {
    "90 neighbours": (lambda points, *_: nearest(points, 90).distances[:, -1], torch_neighbors),
    "Silhouettes": (
        lambda points, types, _: silhouettes(points, members_of(types, N_TYPES), np.arange(len(points))),
        torch_silhouettes,
    ),
    "Partners' ranks": (
        lambda points, types, partners: rank_counts(points, partners, types)[:, 0, 0].mean(axis=0) / len(points),
        torch_ranks,
    ),
}


def all_pairs(scale):
    """Time the exact kernels against plain tiles in torch, which do not settle ties and so flatter the device."""
    for n_cells, spread in ((2_000, 1.0), (200_000 // scale, 1.0), (200_000 // scale, 0.0)):
        points, types, _ = blobs(n_cells, spread)
        arguments = points, types, points + np.random.default_rng(1).standard_normal(points.shape, np.float32)
        for task, (kernel, on_device) in ALL_PAIRS.items():
            ours, _, expected = timed(functools.partial(one_call()(kernel), *arguments), CORES)
            theirs, found = best_of(functools.partial(on_device, *arguments), 1)
            np.testing.assert_allclose(found, expected, atol=2e-3)
            if n_cells > 2_000:  # the first round only warms both up
                print(
                    f"{task}, {n_cells:,} points, types {spread:g} sd apart: {ours:.2f} s on {CORES} threads, "
                    f"{theirs:.2f} s on {DEVICE}, {ours / theirs:.1f}x"
                )


def cvae(scale):
    """Train the CVAE on each device, and compare the validation losses."""
    screen, losses = ve.datasets.simulate_screen(), []
    counts = atlas(200_000 // scale)[0][:10_000].copy()
    for device in ("cpu", DEVICE):
        model = ve.models.CVAE.train(screen, perturbation_key="perturbation", epochs=1, device=device)
        assert model.predict(screen, n_cells=5).X.sum() > 0
        train = functools.partial(ve.models.CVAE.train, counts, epochs=max(1, 25 // scale), device=device)
        seconds, model = best_of(train, 1)
        losses.append(model.training.history["validation_reconstruction"].iloc[-1])
        print(f"CVAE on {device}: {seconds:.1f} s, validation loss {losses[-1]:.1f}")
    np.testing.assert_allclose(*losses, rtol=0.01)


def steps(scale):
    """Print when each step of the verdict begins and ends, on all threads."""
    timeline(lambda: judge(200_000 // scale, "cpu"))


def timeline(work):
    """Run `work` with a clock around each of `STEPS`, and print those that last over 30 ms."""
    monitor, began, rows = sys.monitoring, {}, []
    modules = [module for name, module in sys.modules.items() if name.startswith("vae_eval.")]
    functions = [value for module in modules for name, value in vars(module).items() if name in STEPS]
    codes = {function.__code__ for function in functions if "vae_eval" in repr(getattr(function, "__code__", ""))}

    def begin(*_):
        began[sys._getframe(1)] = time.perf_counter()

    def end(code, *_):
        rows.append((began.pop(sys._getframe(1)), time.perf_counter(), code.co_name))

    with contextlib.ExitStack() as stack:
        monitor.use_tool_id(monitor.PROFILER_ID, "steps")
        stack.callback(monitor.free_tool_id, monitor.PROFILER_ID)
        monitor.register_callback(monitor.PROFILER_ID, monitor.events.PY_START, begin)
        monitor.register_callback(monitor.PROFILER_ID, monitor.events.PY_RETURN, end)
        for code in codes:
            monitor.set_local_events(monitor.PROFILER_ID, code, monitor.events.PY_START | monitor.events.PY_RETURN)
            stack.callback(monitor.set_local_events, monitor.PROFILER_ID, code, 0)
        start = time.perf_counter()
        work()
    for first, last, name in sorted(rows):
        if last - first > 0.03:
            print(f"  {first - start:5.2f} to {last - start:5.2f} s  {name}")


PARTS = {part.__name__: part for part in (verdict, steps, scib, million, all_pairs, cvae)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--smaller", type=int, default=1, help="divide the numbers of cells by this")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    warnings.simplefilter("ignore")
    sys.stdout.reconfigure(line_buffering=True)
    scvi.settings.verbosity, ve.settings.progress = logging.ERROR, False
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    print(f"{CORES} cores, {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'no GPU'}, torch {torch.__version__}")
    failed = False
    for name in arguments.parts or PARTS:
        started = time.perf_counter()
        try:
            PARTS[name](arguments.smaller)
        except Exception:  # noqa: BLE001
            failed = True
            traceback.print_exc(-6, sys.stdout)
        print(f"[{name}: {time.perf_counter() - started:.0f} s]")
    sys.exit(failed)
