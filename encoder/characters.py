"""Character fusion: a second vector from a text's spelling, mixed in through a gate."""

import json
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from isotrope.encoder.packing import FILLER

_BLANK = 0  # the character that stands for none
_BUCKETS = 8192  # that code points are hashed into
_CHARACTERS_A_TOKEN = 12  # the rest of a longer token is not read
_CHARACTER_WIDTH = 32
_WINDOW = 5
_FILTERS = 256
_FIRST_GATE = 0.02


def spell_vocabulary(tokenizer_json: str, size: int) -> Tensor:
    """[size, C]: each token's hashed characters, then blanks. Special tokens have none.

    A word's tokens, end to end, spell the same however the word was split.
    """
    tokenizer = json.loads(tokenizer_json)
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pieces with their scores, in order
        vocabulary = {piece: token_id for token_id, (piece, _) in enumerate(vocabulary)}
    # WordPiece marks the pieces that continue a word. The others mark those that begin one.
    inner = tokenizer["model"].get("continuing_subword_prefix")
    pieces = np.zeros(size, dtype=f"U{_CHARACTERS_A_TOKEN}")
    for piece, token_id in vocabulary.items():
        if inner:
            piece = piece.removeprefix(inner) if piece.startswith(inner) else f" {piece}"
        pieces[token_id : token_id + 1] = piece  # a slice, since an id may lie past `size`
    for added in tokenizer["added_tokens"]:
        pieces[added["id"] : added["id"] + 1] = "" if added["special"] else added["content"]
    code_points = torch.from_numpy(pieces.view(np.int32).reshape(size, -1))
    return torch.where(code_points == 0, _BLANK, code_points % (_BUCKETS - 1) + 1)


def character_windows(characters: Tensor, segments: Tensor) -> Tensor:
    """S slots' characters [S, C] and segments [S] to the window around each, [S, C, window].

    A window passes over blanks into the tokens beside it, and ends with its text. A blank's own
    is all blank.
    """
    owners = segments[:, None].expand_as(characters)
    present = characters != _BLANK
    # Closed up in one line, characters count from 1. Every blank goes to place 0.
    places = present.long().flatten().cumsum(dim=0).view_as(characters) * present.long()
    around = places[..., None] + torch.arange(_WINDOW, device=places.device)

    def windows(values: Tensor) -> Tensor:
        line = functional.pad(torch.zeros_like(values.flatten()), (0, _WINDOW))
        return line.scatter(0, places.flatten() + _WINDOW // 2, values.flatten())[around]

    visible = present[..., None] & (windows(owners) == owners[..., None])
    return torch.where(visible, windows(characters), _BLANK)


class CharacterFusion(nn.Module):
    spellings: Tensor

    def __init__(self, spellings: Tensor, dimension: int) -> None:
        super().__init__()
        self.register_buffer("spellings", spellings)
        self.embedding = nn.Embedding(_BUCKETS, _CHARACTER_WIDTH, padding_idx=_BLANK)
        # With no bias, a blank window adds nothing to a sum.
        self.convolution = nn.Linear(_WINDOW * _CHARACTER_WIDTH, _FILTERS, bias=False)
        self.projection = nn.Linear(_FILTERS, dimension)
        self.gate = nn.Linear(2 * dimension, 1)
        # Large enough for tanh to bend, or the filters would count characters in any order.
        nn.init.kaiming_normal_(self.convolution.weight)
        nn.init.zeros_(self.gate.weight)
        nn.init.constant_(self.gate.bias, math.log(_FIRST_GATE / (1 - _FIRST_GATE)))

    def forward(
        self, vectors: Tensor, token_ids: Tensor, segments: Tensor, starts: Tensor, skips: Tensor
    ) -> Tensor:
        """Unit vectors [N, D], with their S slots' tokens [S] and segments [S], to [N, D]."""
        members = segments[starts, None] == segments  # [N, S]
        slots = torch.arange(segments.shape[0], device=segments.device)
        skipped = (members & (slots < (starts + skips)[:, None])).any(dim=0)
        unread = skipped | (segments == FILLER)
        characters = torch.where(unread[:, None], _BLANK, self.spellings[token_ids].long())
        windows = self.embedding(character_windows(characters, segments)).flatten(2)
        features = self.convolution(windows).tanh().sum(dim=1)  # [S, filters]
        with torch.autocast(vectors.device.type, enabled=False):
            weights = members.float()
            counts = weights @ (characters != _BLANK).float().sum(dim=1, keepdim=True)
            pooled = weights @ features.float() / counts.clamp(min=1).sqrt()
            # At unit length, the gate alone says how far spelling can move a vector.
            spelt = functional.normalize(self.projection(pooled), dim=-1)
            gate = self.gate(torch.cat([vectors, spelt], dim=1)).sigmoid()  # [N, 1]
            fused: Tensor = gate * spelt + (1 - gate) * vectors
            return functional.normalize(fused, dim=-1)
