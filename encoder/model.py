"""A whole text encoder: loading it, running it in PyTorch and saving it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer, normalizers
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel
from transformers.utils import logging as transformers_logging

from isotrope.encoder.characters import CharacterFusion, spell_vocabulary
from isotrope.encoder.devices import autocast, best_device
from isotrope.encoder.heads import DimensionGate, LayerFusion
from isotrope.encoder.network import Network, Proof
from isotrope.encoder.packing import Pack, Packer
from isotrope.encoder.pooling import Head
from isotrope.encoder.settings import (
    ModelError,
    Settings,
    StoredHeads,
    read_settings,
    write_settings,
)
from isotrope.encoder.tokens import TextRules, TextTokenizer, merge_windows

log = logging.getLogger(__name__)

_TOKEN_BUDGETS = {"cpu": 2048, "cuda": 16_384}
_TEXTS_TOKENISED_TOGETHER = 8192
_LONGEST_LIMIT = 2**20  # transformers writes "no limit" as 1e30


class NotFiniteError(ModelError):
    pass


@dataclass(frozen=True)
class Encoder:
    name: str
    network: Network
    tokenizer: TextTokenizer
    settings: Settings
    source_tokenizer: Any  # transformers' own, which knows how to save itself

    @classmethod
    def load(
        cls,
        model: str | Path,
        device: torch.device | None = None,
        *,
        trust_remote_code: bool = False,
    ) -> "Encoder":
        """Load a Hugging Face name or a folder, in fp32."""
        name = str(model)
        with _naming_failures(name):
            settings = read_settings(name)
            transformer, source = _load_pretrained(name, settings.subfolder, trust_remote_code)
        config = transformer.config
        network = Network(transformer, settings.head or _default_head(config)).eval()
        max_length = settings.max_length or source.model_max_length
        if positions := getattr(config, "max_position_embeddings", None):
            max_length = min(max_length, positions - network.first_position)
        if max_length > _LONGEST_LIMIT:
            raise ModelError(f"{name} states no length limit; set max_seq_length in its folder")
        with _naming_failures(name):
            masking = Proof(transformer, max_length).masking()
        if masking is None:
            raise ModelError(f"{name} is a {config.model_type}, whose vectors change with padding")
        network.masking = masking
        if not network.packs:
            log.info("%s cannot share rows between texts; using length-sorted batches", name)
        rules = TextRules(
            max_length, settings.prompts, settings.default_prompt, network.head.include_prompt
        )
        tokenizer = TextTokenizer(_tokenizer_json(name, source, settings.lower_case), rules)
        _check_prompt_lengths(name, tokenizer, source)
        network.to(device or best_device())
        stored = settings.own_heads
        settings = replace(settings, head=network.head, max_length=max_length, own_heads=None)
        encoder = cls(name, network, tokenizer, settings, source)
        if stored:
            with _naming_failures(name):
                encoder.with_heads(**stored.switches)
                network.own_heads.load_state_dict(stored.weights)
        return encoder

    def with_prompts(self, prompts: Mapping[str, str]) -> "Encoder":
        """The same network, with these prompts laid over the model's own.

        A document prompt becomes the default, if there is none: the model will expect it.
        """
        default = self.settings.default_prompt or ("document" if prompts.get("document") else None)
        rules: dict[str, Any] = {
            "prompts": {**self.settings.prompts, **prompts},
            "default_prompt": default,
        }
        tokenizer = self.tokenizer.with_rules(**rules)
        _check_prompt_lengths(self.name, tokenizer, self.source_tokenizer)
        return replace(self, tokenizer=tokenizer, settings=replace(self.settings, **rules))

    def with_heads(
        self, *, layer_fusion: int = 0, dimension_gate: bool = False, character_fusion: bool = False
    ) -> "Encoder":
        """Add to the network, in place, those of these heads that it lacks.

        `layer_fusion` is how many of the last layers to mix.
        """
        config, own = self.network.transformer.config, self.network.own_heads
        if layer_fusion and not 2 <= layer_fusion <= config.num_hidden_layers:
            raise ModelError(
                f"layer_fusion={layer_fusion} must be 0 for none, or from 2 up to the "
                f"{config.num_hidden_layers} layers of {self.name}"
            )
        # The same first weights in every process, and the caller's random numbers left alone.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            if layer_fusion and not own.layer_fusion:
                own.layer_fusion = LayerFusion(layer_fusion)
            if character_fusion and not own.character_fusion:
                spellings = spell_vocabulary(self.tokenizer.tokenizer_json, config.vocab_size)
                own.character_fusion = CharacterFusion(spellings, self.dimension)
            if dimension_gate and not own.dimension_gate:
                own.dimension_gate = DimensionGate(self.dimension)
        own.to(self.device).train(self.network.training)
        return self

    @property
    def width(self) -> int:
        """Of the transformer's states."""
        return int(self.network.transformer.config.hidden_size)

    @property
    def depth(self) -> int:
        """The transformer's layers."""
        return int(self.network.transformer.config.num_hidden_layers)

    @property
    def dimension(self) -> int:
        return self.network.head.dimension(self.width)

    @property
    def max_length(self) -> int:
        return self.tokenizer.rules.max_length

    @property
    def device(self) -> torch.device:
        return self.network.transformer.device

    def packer(self, token_budget: int) -> Packer:
        return Packer(self.max_length, token_budget, self.network.packs)

    @torch.no_grad()
    def embed(
        self,
        texts: Sequence[str],
        *,
        prompt: str | None = None,
        dtype: torch.dtype = torch.float32,
        on_progress: Callable[[int], object] = lambda texts_done: None,
    ) -> NDArray[np.float32]:
        """[N, D] unit rows. `prompt` is a prompt's name, and `dtype` that of the products."""
        prefix = self.tokenizer.prefix(prompt)

        def forward(pack: Pack) -> NDArray[np.float32]:
            found = self.network.run(pack).cpu().numpy()
            on_progress(len(found))
            return found

        packer = self.packer(_TOKEN_BUDGETS[self.device.type])
        vectors = np.empty((len(texts), self.dimension), dtype=np.float32)
        with autocast(self.device, dtype):
            for first in range(0, len(texts), _TEXTS_TOKENISED_TOGETHER):
                block = slice(first, first + _TEXTS_TOKENISED_TOGETHER)
                tokens = self.tokenizer(texts[block], [prefix] * len(texts[block]))
                vectors[block] = merge_windows(
                    packer.map(forward, tokens, self.dimension), tokens.windows
                )
        if not np.isfinite(vectors).all():
            raise NotFiniteError(f"{self.name} gives vectors that are not finite")
        return vectors

    def save(self, folder: Path) -> None:
        """Write a folder for `load`. Without own heads, sentence-transformers reads it too."""
        with quiet_transformers():
            self.network.transformer.save_pretrained(folder)
        self.source_tokenizer.save_pretrained(folder)
        own = self.network.own_heads
        stored = StoredHeads(own.switches, own.state_dict()) if self.network.has_own_heads else None
        write_settings(folder, replace(self.settings, own_heads=stored), self.width)


@contextmanager
def _naming_failures(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # each file format, the hub and each architecture has its own kinds
        if "trust_remote_code" in str(error):
            raise ModelError(
                f"{name} comes with code of its own; read it, then pass --trust-remote-code"
            ) from None
        where = "" if Path(name).exists() else ", which is not a folder, from Hugging Face"
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot load the model {name}{where}: {reason}") from error


def _default_head(config: Any) -> Head:
    """What sentence-transformers gives a plain transformers model."""
    generates = (config.architectures or [""])[0].endswith("ForCausalLM")
    return Head(["lasttoken" if generates and getattr(config, "is_causal", True) else "mean"])


def _load_pretrained(
    name: str, subfolder: str, trust_remote_code: bool
) -> tuple[PreTrainedModel, Any]:
    if Path(name).exists() and not Path(name, subfolder, "config.json").is_file():
        raise ModelError(f"{name} is not a model folder: it has no config.json")
    options: dict[str, Any] = {"subfolder": subfolder, "trust_remote_code": trust_remote_code}
    with quiet_transformers():
        config = AutoConfig.from_pretrained(name, **options)
        if config.is_encoder_decoder:
            raise ModelError(
                f"{name} is a {config.model_type} encoder-decoder, which is not supported"
            )
        if getattr(config, "use_cache", False):
            config.use_cache = False
        transformer, loading = AutoModel.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, **options
        )
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    # The pooler is a head for classification, which no embedding passes through.
    if missing := sorted(key for key in loading["missing_keys"] if not key.startswith("pooler.")):
        raise ModelError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ModelError(f"{name} lacks its tokenizer's vocabulary (tokenizer.json)")
    return transformer, tokenizer


def _check_prompt_lengths(name: str, tokenizer: TextTokenizer, source: Any) -> None:
    """sentence-transformers ends a prompt before its last token if that is a declared special."""
    if tokenizer.rules.include_prompt:
        return
    for prefix in filter(None, tokenizer.rules.prompts.values()):
        (ids,) = tokenizer([""], [prefix]).ids
        if tokenizer([" a b"], [prefix]).skips[0] != len(ids) - (ids[-1] in source.all_special_ids):
            raise ModelError(f"{name} has include_prompt=false, but no clear end to {prefix!r}")


def _tokenizer_json(name: str, source: Any, lower_case: bool) -> str:
    if not hasattr(source, "backend_tokenizer") or source.truncation_side != "right":
        raise ModelError(f"{name} needs a fast tokenizer that truncates on the right")
    tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
    if getattr(source, "split_special_tokens", False):
        raise ModelError(f"{name} uses split_special_tokens, which Isotrope cannot reproduce")
    if lower_case:
        steps = [normalizers.Lowercase(), tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
    return str(tokenizer.to_str())


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide its report on unused heads and its bars for local files. Downloads keep theirs."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    hook = transformers_logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True})
    )
    try:
        yield
    finally:
        transformers_logging.set_tqdm_hook(hook)
        transformers_logging.set_verbosity(verbosity)
