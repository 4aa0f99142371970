"""All that a model and the runner may ask of the hardware.

Activations are [rows, width], in a dtype that the back end chooses. A layer's keys and values are each
[kv_heads, slots, head_dim], or in int8 as `ChannelScales` says. Index tensors are int32. Tensors are
contiguous and inputs are left intact, unless an operation says otherwise.

NaN or infinity reaches only the results that depend on it: never another sequence's rows, and never earlier
rows of its own, which may be a prefix that other requests share.

On a CPU, every operation is batch-invariant: a row's result has the same bits whatever other rows there are,
however its keys are divided between reads, and with any number of threads.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from trunkline.kernels.formats import ExpertParts, StoredPart
from trunkline.records import Slots
from trunkline.sources.shapes import Heads

# Handles, which only the back end that made them can look into.
Matrix: TypeAlias = Any
HeadMatrices: TypeAlias = Any
Experts: TypeAlias = Any
AttentionPlan: TypeAlias = Any
StateUpdatePlan: TypeAlias = Any
Recordable: TypeAlias = Callable[..., Sequence[Any]]  # see Kernels.record


class Read(NamedTuple):
    """Some consecutive query rows attend to some slots.

    A row's result is the softmax over all the reads that cover it, so a prefix that many rows share is
    one read. Each row lies in exactly one causal read, and in at most MAX_SHARED_READS others. Its reads are
    listed in order of position, and meet at multiples of `Kernels.attention_block_keys`.
    """

    first_row: int
    rows: int
    slots: Slots
    causal: bool  # the last row sees every slot, and each row before it one fewer
    window: int | None = None  # if causal: of the slots that a row would see, it sees only the last so many
    position: int = 0  # of the first slot's token in its sequence


MAX_SHARED_READS = 3


class HeadNorms(NamedTuple):
    """An RMS norm over each head of queries, of keys and perhaps of values. Weights are float32 [dim]."""

    query: Tensor
    key: Tensor
    eps: float
    value: Tensor | None = None


class ChannelScales(NamedTuple):
    """What int8 keys and values need in order to be written or read. Each is float32 [kv_heads, dim].

    A head is divided by its channel scales. It then goes through an orthonormal Hadamard transform, in blocks
    of the largest power of two that divides `dim`, which spreads what outliers are left over the block. Its
    slot holds `dim` codes within ±127, and then their float32 scale, which is NaN if the head was not finite.
    """

    keys: Tensor
    values: Tensor


SCALE_BYTES = torch.float32.itemsize
# A head's scale makes its largest magnitude one of these: the one with which rounding loses least.
TRIED_PEAKS = tuple(127.4 - 0.35 * step for step in range(16))


def slot_width(dim: int, dtype: torch.dtype) -> int:
    """The elements that a head takes in a pool."""
    return dim + SCALE_BYTES if dtype == torch.int8 else dim


def head_dim(pool: Tensor) -> int:
    return pool.shape[2] - slot_width(0, pool.dtype)


class Activation(NamedTuple):
    """What an MLP makes of its gate and its up projection.

    silu           silu(gate) * up
    gelu           gelu(gate) * up, with GELU in its tanh form
    clamped_silu   g * sigmoid(sharpness * g) * (u + 1); g is min(gate, limit), and u is up within ±limit
    squared_relu   relu(up) ** 2; there is no gate
    """

    kind: Literal["silu", "gelu", "clamped_silu", "squared_relu"]
    sharpness: float = 1
    limit: float = math.inf

    @property
    def has_gate(self) -> bool:
        return self.kind != "squared_relu"

    @property
    def can_fuse(self) -> bool:
        """Whether `Kernels.gated_linear` applies it."""
        return self.kind in ("silu", "gelu")


SILU, GELU, SQUARED_RELU = Activation("silu"), Activation("gelu"), Activation("squared_relu")


class ExpertBiases(NamedTuple):
    """Each is float32 [experts, outputs]."""

    gate: Tensor
    up: Tensor
    down: Tensor


class Routing(NamedTuple):
    """How a row's logits choose its `top_k` experts, and their shares. The first of equals wins.

    The largest logits win, and the shares are their softmax over all experts. With a `sigmoid_bias`, the
    shares are instead the logits' sigmoids, and the largest sums of share and bias win. Those experts may
    form equal `groups`, each worth its two largest sums, of which only the `top_groups` take part.
    """

    top_k: int
    rescale: bool  # whether the winners' shares are scaled to sum to 1
    scales: Tensor | None = None  # float32 [experts]; what each expert's share is then multiplied by
    sigmoid_bias: Tensor | None = None  # float32 [experts]
    groups: int = 1
    top_groups: int = 1


class StateUpdate(NamedTuple):
    """Consecutive rows that continue one state, and leave the result in another or the same.

    Each of a step's rows lies in exactly one update. `source` is the `target` of an earlier update of the
    step only if that one's rows lie directly before. Several updates may read one source that none writes.
    """

    first_row: int
    rows: int
    position: int  # of the first row
    source: int  # a state slot; ignored at position 0
    target: int  # a state slot, or NOWHERE


NOWHERE = -1


def chains(updates: Sequence[StateUpdate]) -> list[list[StateUpdate]]:
    """Groups a step's updates, given in row order, so that each starts from the result of the one before.

    Chains are independent: none writes a slot that another reads or writes. Within one, a later update
    may write the slot that the first one read.
    """
    groups: list[list[StateUpdate]] = []
    previous_end = None
    for update in updates:
        if not update.position or (update.first_row, update.source) != previous_end:
            groups.append([])
        groups[-1].append(update)
        previous_end = update.first_row + update.rows, update.target
    return groups


class DeltaWeights(NamedTuple):
    """The small parameters of a gated delta layer, in float32."""

    decay_rate: Tensor  # [value_heads], positive
    decay_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float
    tiled_heads: bool = False  # the order of value heads in a GGUF file


class MambaWeights(NamedTuple):
    """The small parameters of a Mamba-2 layer, in float32."""

    decay_rate: Tensor  # [heads], positive
    step_bias: Tensor  # [heads]
    skip: Tensor  # [heads]
    norm: Tensor  # [heads * head_dim]
    eps: float
    least_step: float = 0
    most_step: float = math.inf


class Filters(NamedTuple):
    """Sampling's settings: float32 tensors with a value for each row."""

    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 is off
    top_p: Tensor
    min_p: Tensor
    uniform: Tensor


def stacked_shape(parts: Sequence[StoredPart], gated: bool) -> tuple[int, int]:
    """The outputs and inputs of the matrix that `Kernels.pack` makes of these parts."""
    shapes = [part.shape for part in parts]
    if len({inputs for _, inputs in shapes}) != 1 or (gated and shapes != [shapes[0]] * 2):
        raise ValueError(f"weights of shapes {shapes} cannot be stacked")
    return sum(outputs for outputs, _ in shapes) // (2 if gated else 1), shapes[0][1]


class Kernels(Protocol):
    name: str
    device: torch.device
    dtype: torch.dtype  # of weights that are not quantized, and by default of keys and values
    keeps_blocks: bool  # whether weights in GGUF's tuned types stay as they are stored, or become `dtype`
    attention_block_keys: int  # attention sums over blocks of this many positions, which a read may not cut

    def empty_pool(self, planes: int, slots: int, dim: int, dtype: torch.dtype | None = None) -> Tensor:
        """Uninitialized. On a CPU it takes no memory until it is written."""

    def pack(self, parts: Sequence[StoredPart], gated: bool = False) -> Matrix:
        """Stacks parts of one format in the back end's own layout. A `gated` pair is a gate and an up."""

    def pack_by_head(self, parts: Sequence[StoredPart]) -> HeadMatrices:
        """A weight for each head. All have one shape and format."""

    def pack_experts(
        self,
        experts: Iterable[ExpertParts],
        activation: Activation = SILU,
        biases: ExpertBiases | None = None,
    ) -> Experts: ...

    def record(self, function: Recordable) -> Recordable:
        """Returns a stand-in that may replay the function's kernel calls without running its Python.

        The function takes hashable options, and then index tensors, plans or None. It returns activations
        or None. Which calls it makes may depend only on the options, and on which inputs are None.
        """

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        """Rows of a packed matrix, so that tied embeddings are stored once."""

    def linear(self, x: Tensor, weight: Matrix) -> Tensor: ...

    def gated_linear(self, x: Tensor, weight: Matrix, gelu: bool = False) -> Tensor:
        """silu(x @ gate.T) * (x @ up.T), or with GELU in its tanh form in place of SiLU."""

    def linear_by_head(self, x: Tensor, weights: HeadMatrices, keeps_rest: bool) -> Tensor:
        """Multiplies the last elements of each of a row's heads by that head's own weight.

        The head's other elements come before its product if `keeps_rest`, and are otherwise dropped.
        """

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """For rows that hold their gates, if the activation has any, and then their up projections."""

    def add(self, x: Tensor, addend: Tensor) -> None:
        """Adds activations, or one float32 vector, to `x`. This and the next three work in place."""

    def scale(self, x: Tensor, factor: float) -> None: ...

    def gate(self, x: Tensor, gates: Tensor) -> None:
        """Multiplies `x` by sigmoid(`gates`), which has its shape, or one column."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Makes `x` into cap * tanh(x / cap)."""

    def select_columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        """A copy."""

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """A copy of the parts, side by side."""

    def mix_experts(self, x: Tensor, router_logits: Tensor, experts: Experts, routing: Routing) -> Tensor:
        """The sum, by their shares, of each row's experts: activation(gate x, up x) @ down.T, with biases.

        `router_logits` are activations, [rows, experts], and routing is in float32. A row that holds NaN may
        give anything, but must choose experts that exist.
        """

    def rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Adds `update` to `residual` in place, and returns the normalized sum. `weight` is float32."""

    def rotation(self, positions: Tensor, frequencies: Tensor, gain: float = 1) -> Tensor:
        """RoPE's cosines and then its sines, times `gain`, in float32."""

    def rotate_and_store(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        write_slots: Tensor,
        keys: Tensor,
        values: Tensor,
        norms: HeadNorms | None = None,
        channel_scales: ChannelScales | None = None,
    ) -> Tensor:
        """Applies `norms`, then RoPE; writes keys and values where the slot is not negative; returns queries.

        `qkv` is [rows, (query + 2 * key_value) * dim] and may be overwritten. `rotation` is float32
        [rows, turned], with `turned` even and at most dim: cosines, then sines. Element i of a head pairs
        with i + turned / 2, and elements from `turned` on stay as they are; with None, all do. The result
        is [rows, query, dim], and is for `attend` alone. There may be no query heads.
        """

    def rotate(
        self, x: Tensor, rotation: Tensor, dim: int, norm: Tensor | None = None, eps: float = 0
    ) -> None:
        """Does in place, to heads of `dim` elements, what `rotate_and_store` does to queries."""

    def store_keys(
        self, x: Tensor, write_slots: Tensor, keys: Tensor, channel_scales: ChannelScales | None = None
    ) -> None:
        """Writes each row to its slot, unless that is negative. `keys` has one head."""

    def plan_attention(self, reads: Sequence[Read], rows: int, heads: Heads) -> AttentionPlan:
        """Divides a step's attention into work, once for all layers. Several plans may be in use at once."""

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: AttentionPlan,
        scale: float | None = None,
        sinks: Tensor | None = None,
        channel_scales: ChannelScales | None = None,
    ) -> Tensor:
        """Returns [rows, query * dim]. `queries` may have that shape too, and `values` may be `keys`.

        Scores are scaled by `scale`, or else by dim ** -0.5. `sinks`, float32 [query], is one more score in
        each of a head's softmaxes, with a value of zero. Slots that no read lists may hold NaN.
        """

    def plan_state_updates(self, updates: Sequence[StateUpdate]) -> StateUpdatePlan:
        """Prepares a step's updates, in row order and none empty, once for all calls of the next three.

        They act as if they took the updates one by one: start from the source's state, or at position 0
        from zeros, whatever the source; go through the rows; store the whole state in the target, unless
        that is NOWHERE. No other slot changes, and unread slots may hold NaN. See `chains` for what may run
        at once. Rows may lie in no update, and their results are then undefined. States are float32; each
        slot's is contiguous, but slots lie `stride(0)` apart, which may pass 2 ** 31 in all.
        """

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        tails: Tensor,
        plan: StateUpdatePlan,
        gated: bool,
        bias: Tensor | None = None,
    ) -> Tensor:
        """A short causal convolution of each channel: c[t] = bias + sum(weight[j] * u[t - (taps - 1) + j]).

        `weight` is float32 [taps, channels], with 2 to 4 taps. `tails` is [slots, taps - 1, channels]: the
        latest rows of u, oldest first. Returns [rows, channels]. If not `gated`, u is `x` and the result is
        silu(c). If `gated`, `x` is [rows, 3 * channels], the thirds B, C and X; u is B * X and the result
        is C * c, with no SiLU.
        """

    def delta_rule(
        self,
        qkv: Tensor,
        gates: Tensor,
        z: Tensor,
        weights: DeltaWeights,
        states: Tensor,
        plan: StateUpdatePlan,
    ) -> Tensor:
        """The gated delta rule and its gated norm. Returns [rows, value_heads * value_dim], the shape of `z`.

        `states` is [slots, value_heads, key_dim, value_dim]. A row of `qkv` is all q, all k, then all v:
        2 * key_heads * key_dim + value_heads * value_dim wide. Value head h uses q and k of head
        h // (value_heads // key_heads), or with `tiled_heads` of head h % key_heads. A row of `gates` is all
        b, then all a: 2 * value_heads wide. For each row and value head, in float32, with S its state:

            q = q * rsqrt(sum(q * q) + 1e-6) * key_dim ** -0.5
            k = k * rsqrt(sum(k * k) + 1e-6)
            S = S * exp(-decay_rate * softplus(a + decay_bias))     the exponent may be -100 or less
            S = S + outer(k, sigmoid(b) * (v - k @ S))
            o = q @ S
            result = o * rsqrt(mean(o * o) + eps) * norm * silu(z)
        """

    def mamba_scan(
        self,
        xbc: Tensor,
        steps: Tensor,
        z: Tensor,
        weights: MambaWeights,
        states: Tensor,
        plan: StateUpdatePlan,
    ) -> Tensor:
        """Mamba-2's scan and its gated norm. Returns [rows, heads * head_dim], the shape of `z`.

        `states` is [slots, heads, state_dim, head_dim], and `steps` [rows, heads]. A row of `xbc` is all x,
        all B, then all C: heads * head_dim + 2 * groups * state_dim wide. Head h uses B and C of group
        h // (heads // groups). For each row and head, in float32, with S its state:

            step = clamp(softplus(steps + step_bias), least_step, most_step)
            S = S * exp(-decay_rate * step) + outer(B, step * x)
            y = (C @ S + skip * x) * silu(z)
            result = y * rsqrt(mean(y * y) + eps) * norm            the mean is over the group's heads
        """

    def sample(self, logits: Tensor, filters: Filters | None) -> Tensor:
        """A token for each row of float32 logits, or -1 where a row holds NaN or its maximum is infinite.

        No filters means greedy, and greedy takes the first of equal maxima. Otherwise temperature, top-k,
        top-p and min-p apply in that order, each keeping all tokens that tie with its last. The token is
        the one at which the kept probabilities, summed in vocabulary order, pass `uniform` of their total.
        """

    def gather_slots(self, pool: Tensor, slots: Tensor, out: Tensor) -> None:
        """Copies from a pool, [planes, slots, dim], to the tiers' layout, [tokens, planes, dim]."""

    def scatter_slots(self, pool: Tensor, slots: Tensor, packed: Tensor) -> None:
        """The reverse of `gather_slots`."""
