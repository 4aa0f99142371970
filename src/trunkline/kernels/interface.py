"""All that a model and the runner may ask of the hardware.

Activations are [rows, width], in a dtype that the back end chooses. A layer's keys and values are each
[kv_heads, slots, head_dim], in the model's dtype. Index tensors are int32.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from trunkline.records import Slots

Matrix = TypeVar("Matrix")
AttentionPlan = TypeVar("AttentionPlan")


class Read(NamedTuple):
    """Some consecutive query rows attend to some slots.

    A row's result is the softmax over all the reads that cover it, so a prefix that many rows share is
    one read. Each row lies in exactly one causal read, and in at most MAX_SHARED_READS others.
    """

    first_row: int
    rows: int
    slots: Slots
    causal: bool  # the last row sees every slot, and each row before it one fewer


MAX_SHARED_READS = 3


class Heads(NamedTuple):
    query: int
    key_value: int
    dim: int


class Filters(NamedTuple):
    """Sampling's settings: float32 tensors with a value for each row."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 is off
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor


class Kernels(Protocol[Matrix, AttentionPlan]):
    name: str
    device: torch.device
    dtype: torch.dtype  # of weights, keys and values

    def empty_pool(self, planes: int, slots: int, dim: int) -> Tensor:
        """Uninitialized. On a CPU it takes no memory until it is written."""

    def pack(self, weight: Tensor) -> Matrix:
        """Takes an [outputs, inputs] weight, of any dtype on any device, into the back end's own layout."""

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """The same for the two weights of `gated_linear`."""

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """Rows of a packed matrix, so that tied embeddings are stored once."""

    def linear(self, x: Tensor, weight: Matrix) -> Tensor: ...

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """silu(x @ gate.T) * (x @ up.T)"""

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Adds `update` to `residual` in place, and returns the normalized sum. `weight` is float32."""

    def rotate_and_store(
        self, qkv: Tensor, rotation: Tensor, write_slots: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        """Applies RoPE, writes keys and values where the slot is not negative, and returns the queries.

        `qkv` is [rows, (query + 2 * key_value) * dim] and may be overwritten. `rotation` is float32
        [rows, dim]: cosines, then sines; element i pairs with i + dim / 2. The result is
        [rows, query, dim], and may be a view whose rows lie apart.
        """

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> AttentionPlan:
        """Divides a step's attention into work, once for all layers."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, plan: AttentionPlan) -> Tensor:
        """Returns [rows, query * dim], with scores scaled by dim ** -0.5. Unread slots may hold NaN."""

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        """A token for each row of float32 logits, or -1 where a row holds NaN or its maximum is infinite.

        No filters means greedy, and greedy takes the first of equal maxima. Otherwise temperature, top-k,
        top-p and min-p apply in that order, each keeping all tokens that tie with its last. The token is
        the one at which the kept probabilities, summed in vocabulary order, pass `uniform` of their total.
        """

    def gather_rows(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        """Copies from a pool, [planes, slots, dim], to the tiers' layout, [tokens, planes, dim]."""

    def scatter_rows(self, pool: Tensor, slots: Tensor, rows: Tensor) -> None:
        """The reverse of `gather_rows`."""
