"""The parts that a config switches on, and one step of training with them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from isotrope.corpus import Examples
from isotrope.encoder.devices import DTYPES, autocast
from isotrope.encoder.model import Encoder
from isotrope.encoder.tokens import Tokens
from isotrope.training.batches import Batch, Batches
from isotrope.training.defaults import Resolved
from isotrope.training.mlm import MaskedLanguageLoss
from isotrope.training.momentum import MomentumEncoder
from isotrope.training.objective import Objective
from isotrope.training.optimiser import Optimiser
from isotrope.training.passes import Chunk, Passes, seed_of
from isotrope.training.ranks import Ranks
from isotrope.training.rarity import example_weights
from isotrope.training.schedule import Moment
from isotrope.training.teacher import Teacher, imitation

_ONE_POSITIVE_MASKED_IN = 4
_LOSS, _MASKS = 1, 2  # streams of random numbers, besides dropout's


@dataclass(frozen=True)
class Prepared:
    batch: Batch
    seed: int
    chunks: list[Chunk]
    texts: int  # that the ranks embed between them
    places: list[int]  # among those, of each anchor and then each candidate


class Trainer:
    def __init__(
        self,
        encoder: Encoder,
        examples: Examples,
        config: Resolved,
        ranks: Ranks,
        follower: MomentumEncoder | None,
        teacher: Encoder | None = None,
    ) -> None:
        self._encoder, self._config, self._ranks, self._follower = encoder, config, ranks, follower
        self._dtype = DTYPES[config.precision]
        self.imitates = teacher is not None
        self._teacher = Teacher(teacher, config.max_length, self._dtype) if teacher else None
        self._prefixes = list(map(encoder.tokenizer.prefix, encoder.tokenizer.retrieval_prompts()))
        self.batches = Batches(
            examples, config.batch_size, config.seed, config.negatives, config.grouping
        )
        weights = None
        if config.inverse_frequency:
            weights = torch.from_numpy(example_weights(encoder.tokenizer, self.batches))
        self.objective = Objective(config, encoder.dimension, self.batches.relatedness, weights)
        self.objective.to(encoder.device)
        self._mlm = MaskedLanguageLoss(encoder) if config.mlm_weight else None
        self._passes = Passes(
            *(encoder.network, self._dtype, config.max_length, ranks),
            fewest_chunks=-(-config.batch_size // ranks.count // (config.chunk_size or 2**24)),
            cuda_graphs=config.cuda_graphs and not config.gradient_checkpointing,
        )
        self.optimiser = Optimiser(encoder.network, self.objective.parameters(), config)

    def parts(self) -> dict[str, Any]:
        """Those with a state to checkpoint."""
        return {
            "network": self._encoder.network,
            "batches": self.batches,
            "objective": self.objective,
            "optimiser": self.optimiser,
            "follower": self._follower,
        }

    def prepare(self, step: int) -> Prepared:
        """The host's work for a step, which can be done while a GPU is busy with the last."""
        batch, (query, document) = self.batches.at(step), self._prefixes
        texts = [(t, query) for t in batch.anchors] + [(t, document) for t in batch.candidates]
        places = list(range(len(texts)))
        # Without dropout, a text that comes twice has one vector.
        if not self._config.dropout and len(set(texts)) >= self._ranks.count:
            numbers: dict[tuple[str, str], int] = {}
            places = [numbers.setdefault(text, len(numbers)) for text in texts]
            texts = list(numbers)
        own = self._encoder.tokenizer(*zip(*texts[self._ranks.share], strict=True))
        seed = seed_of(self._config.seed, step)
        return Prepared(batch, seed, self._passes.plan(own, seed), len(texts), places)

    def step(
        self,
        prepared: Prepared,
        moment: Moment,
        rate_factor: float,
        trained_share: float,
        momentum: float,
    ) -> dict[str, Tensor]:
        """Update the weights. Returns the step's figures, which a GPU may not have reached yet."""
        batch, scale = prepared.batch, self.optimiser.scaler.scale
        places = torch.tensor(prepared.places).to(self._encoder.device, non_blocking=True)
        figures = {} if self._mlm is None else {"mlm": self._masked_language(self._mlm, prepared)}
        keys = None if self._follower is None else self._keys(self._follower, batch)
        wanted = self._teacher.vectors(batch.anchors, batch.candidates) if self._teacher else None

        def loss_of(distinct: Tensor) -> Tensor:
            torch.manual_seed(seed_of(prepared.seed, _LOSS))  # the same draws on every rank
            vectors, count = distinct[places], len(batch.anchors)
            if wanted is None:
                terms = self.objective(vectors, batch, moment, keys)
            else:
                related = torch.from_numpy(batch.excluded).to(vectors.device, non_blocking=True)
                terms = imitation(vectors, wanted, related)
            loss = torch.stack(list(terms.values())).sum()
            figures.update(terms, loss=loss + figures.get("mlm", 0))
            figures["lowest_cosine"] = (vectors[:count].detach() @ vectors[count:].T).min()
            return scale(loss)

        self._passes.backward(prepared.chunks, prepared.texts, loss_of)
        figures["gradient_norm"] = self.optimiser.step(rate_factor, trained_share)
        if self._follower is not None and keys is not None:
            self._follower.follow(self._encoder.network, momentum)
            self.objective.remember(batch, keys)
        return {name: value.detach() for name, value in figures.items()}

    def _positives(self, batch: Batch, one_in: int = 1) -> Tokens:
        texts = batch.candidates[: len(batch.anchors)][self._ranks.share][::one_in]
        return self._encoder.tokenizer(texts, self._prefixes[1:] * len(texts))

    @torch.no_grad()
    def _keys(self, follower: MomentumEncoder, batch: Batch) -> Tensor:
        packs = list(self._encoder.packer(self._passes.pass_tokens)(self._positives(batch)))
        with autocast(self._encoder.device, self._dtype):
            vectors = torch.cat([follower.network.run(pack) for pack in packs])
        order = torch.tensor([place for pack in packs for place in pack.order])
        return self._ranks.gather(vectors[order.argsort()], len(batch.anchors))

    def _masked_language(self, mlm: MaskedLanguageLoss, prepared: Prepared) -> Tensor:
        """Its gradient waits in the weights, and DDP averages it with the rest."""
        device, seed = self._encoder.device, seed_of(prepared.seed, _MASKS)
        chunks = self._passes.plan(self._positives(prepared.batch, _ONE_POSITIVE_MASKED_IN), seed)
        packs = [pack for chunk in chunks for _, pack in chunk]
        inputs = [[torch.from_numpy(a).to(device) for a in pack.inputs[:2]] for pack in packs]
        torch.manual_seed(seed_of(seed, self._ranks.own))
        chosen = [mlm.choose(*each) for each in inputs]
        weight = self._config.mlm_weight / max(1, sum(int(mask.sum()) for mask in chosen))
        total = torch.zeros((), device=device)
        for (token_ids, segments), mask in zip(inputs, chosen, strict=True):
            with autocast(device, self._dtype):
                loss = weight * mlm(self._encoder.network, token_ids, segments, mask)
            self.optimiser.scaler.scale(loss).backward()
            total += loss.detach()
        return total
