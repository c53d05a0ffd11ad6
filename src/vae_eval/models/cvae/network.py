"""The layers of the reference CVAE."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal, Normal
from torch.nn import functional

N_PROGRAMMES = 8
N_COMPONENTS = 12

_DROPOUT = 0.1
_LOWEST_SD = 1e-3


class Response(nn.Module):
    """The log fold change that a set of targets causes in every gene.

    Targets go by row: 0 is none, then come the trained ones, those known by their embedding alone, and last
    one for all others. A target's effect is a linear function of its embedding, plus an offset if it was
    trained on. A set's effect is a multiple of the sum of its members' effects, plus for each pair of members
    a bilinear function of how strongly they move the leading response programmes.
    """

    embeddings: Tensor
    embedding_effects: Tensor
    offsets: Tensor
    programmes: Tensor
    pair_scale: Tensor
    pair_effects: Tensor

    def __init__(self, n_genes: int, n_trained: int, n_targets: int, n_dimensions: int) -> None:
        super().__init__()
        self.register_buffer("embeddings", torch.zeros(n_targets + 2, n_dimensions + 1))
        self.register_buffer("embedding_effects", torch.zeros(n_dimensions + 1, n_genes))
        self.register_buffer("offsets", torch.zeros(n_trained + 1, n_genes))
        self.register_buffer("programmes", torch.zeros(n_genes, N_PROGRAMMES))
        self.register_buffer("pair_scale", torch.ones(()))
        self.register_buffer("pair_effects", torch.zeros((N_PROGRAMMES + 1) ** 2, n_genes))

    def forward(self, targets: Tensor) -> Tensor:
        """Return the effect of each row of targets."""
        summed, pairs = self.terms(targets)
        several = (targets > 0).sum(dim=1, keepdim=True) > 1
        return torch.where(several, self.pair_scale * summed + pairs @ self.pair_effects, summed)

    def terms(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of the members' effects, and the products of their programme scores summed over pairs."""
        offsets = self.offsets[targets * (targets < len(self.offsets))]
        effects = self.embeddings[targets] @ self.embedding_effects + offsets
        scores = torch.cat([(targets > 0)[..., None], effects @ self.programmes], dim=-1)
        total = scores.sum(dim=1)
        pairs = total[:, :, None] * total[:, None, :] - scores.transpose(1, 2) @ scores
        return effects.sum(dim=1), pairs.flatten(1)


class Network(nn.Module):
    """An encoder and a negative binomial decoder with one hidden layer each, conditioned on batch and response."""

    centre: Tensor
    depth: Tensor
    prior_shares: Tensor
    prior_means: Tensor
    prior_scales: Tensor

    def __init__(self, n_genes: int, n_batches: int, n_latent: int, n_hidden: int, response: Response | None) -> None:
        super().__init__()
        self.response = response
        self.register_buffer("centre", torch.zeros(n_genes))
        self.register_buffer("depth", torch.ones(()))
        self.register_buffer("prior_shares", torch.ones(N_COMPONENTS))
        self.register_buffer("prior_means", torch.zeros(N_COMPONENTS, n_latent))
        self.register_buffer("prior_scales", torch.eye(n_latent).repeat(N_COMPONENTS, 1, 1))
        self.encoder_input = nn.Linear(n_genes, n_hidden)
        self.encoder_batch = nn.Embedding(n_batches, n_hidden)
        self.encoder = nn.Sequential(
            nn.LayerNorm(n_hidden), nn.SiLU(), nn.Dropout(_DROPOUT), nn.Linear(n_hidden, 2 * n_latent)
        )
        self.decoder_input = nn.Linear(n_latent, n_hidden)
        self.decoder_batch = nn.Embedding(n_batches, n_hidden)
        self.decoder_response = nn.Linear(N_PROGRAMMES, n_hidden, bias=False)
        self.head = nn.Linear(n_hidden, n_genes)
        self.log_theta = nn.Parameter(torch.ones(n_genes))
        for layer in (self.encoder_batch, self.decoder_batch, self.decoder_response):
            nn.init.zeros_(layer.weight)

    def effects(self, targets: Tensor | None) -> Tensor | None:
        """Return each cell's response, computed once per perturbation."""
        if self.response is None or targets is None:
            return None
        distinct, inverse = targets.unique(dim=0, return_inverse=True)
        return self.response(distinct)[inverse]

    def features(self, counts: Tensor, effects: Tensor | None) -> Tensor:
        """Log-normalise counts with their response divided out, so that the latent need not encode it."""
        basal = counts if effects is None else counts * (-effects).exp()
        return (basal * (self.depth / basal.sum(dim=1, keepdim=True).clamp(min=1e-6))).log1p_()

    def posterior(self, counts: Tensor, batch: Tensor, effects: Tensor | None) -> Normal:
        """Return q(z | x, batch, perturbation)."""
        hidden = self.encoder_input(self.features(counts, effects).sub_(self.centre)) + self.encoder_batch(batch)
        mean, raw_scale = self.encoder(hidden).chunk(2, dim=1)
        return Normal(mean, functional.softplus(raw_scale) + _LOWEST_SD, validate_args=False)

    def prior(self) -> MixtureSameFamily:
        """Return p(z): a standard normal during training, and afterwards a mixture fitted to the training cells."""
        components = MultivariateNormal(self.prior_means, scale_tril=self.prior_scales, validate_args=False)
        return MixtureSameFamily(Categorical(self.prior_shares), components, validate_args=False)

    def hidden(self, z: Tensor, batch: Tensor, effects: Tensor | None) -> Tensor:
        """Run the decoder up to its last layer. Here the response can interact with the cell's state."""
        hidden = self.decoder_input(z) + self.decoder_batch(batch)
        if self.response is not None and effects is not None:
            hidden = hidden + self.decoder_response(effects @ self.response.programmes)
        return functional.silu(hidden)

    def logits(self, z: Tensor, batch: Tensor, effects: Tensor | None) -> Tensor:
        """Return the logits of each gene's share of a cell's counts."""
        logits = self.head(self.hidden(z, batch, effects))
        return logits if effects is None else logits + effects

    def losses(self, counts: Tensor, batch: Tensor, targets: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the reconstruction loss and the KL, in nats per cell."""
        effects = self.effects(targets)
        q = self.posterior(counts, batch, effects)
        kl = ((q.mean**2 + q.variance - 1) / 2 - q.stddev.log()).sum()
        log_library = counts.sum(dim=1, keepdim=True).log()
        log_odds = self.logits(q.rsample(), batch, effects).log_softmax(dim=1) + log_library - self.log_theta
        theta = self.log_theta.exp()
        log_prob = (counts * log_odds - (counts + theta) * functional.softplus(log_odds)).sum()
        # The gamma functions cancel for zeros and reduce to log(theta) for ones, which leaves few to compute.
        cells, genes = (counts > 1).nonzero(as_tuple=True)
        large = counts[cells, genes]
        log_prob += ((counts > 0).sum(dim=0) * self.log_theta).sum()
        log_prob += (
            torch.lgamma(large + theta[genes]) - torch.lgamma(theta + 1)[genes] - torch.lgamma(large + 1)
        ).sum()
        return -log_prob / len(counts), kl / len(counts)
