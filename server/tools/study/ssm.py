"""Shows that S4 is time-invariant, so its recurrence equals a convolution, and that Mamba's Δ depends on the token."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from cache.common.errors import UserError
from llama.backends.base import Ops
from llama.backends.op_specs import LayerCacheRef, ScanSpec
from llama.backends.reference.functional import scan_by_convolution
from llama.checkpoint.download import fetch_checkpoint
from llama.config import SSMConfig
from llama.models import read_config
from llama.options import ModelOptions
from server.processing.text.tokenizer import load_tokenizer
from server.tools.reporting import plots
from server.tools.study.harness import ActivationRecorder, Operation, SingleOpModel, build_single_layer_config
from server.tools.study.quality import encode_text
from server.tools.study.result import Column, StudyResult

NUM_TOKENS = 128
NUM_CHANNELS = 16
STATE_SIZE = 16
CHANNEL_COLORS = {6: plots.BLUE, 9: plots.PURPLE, 12: plots.GREEN, 15: plots.ORANGE}  # the channels that are reported
SENTENCE = "The cat sat on the mat , and then the cat saw that the door was open ."
S4_CONFIG = SSMConfig(kind="s4", num_channels=NUM_CHANNELS, state_size=STATE_SIZE)

# A is that of S4D-Real, and each channel has its own step size Δ.
A = -torch.arange(1.0, STATE_SIZE + 1).expand(NUM_CHANNELS, -1).contiguous()
DELTA = torch.logspace(-2.5, -0.5, NUM_CHANNELS)
B = torch.ones(STATE_SIZE)
C = torch.linspace(1, -0.5, STATE_SIZE)


class SelectiveDeltas(NamedTuple):
    token_labels: list[str]
    deltas: Tensor  # [num_tokens, num_channels]
    source: str  # describes the layer and its weights


def study_ssm(model: str | None, options: ModelOptions) -> StudyResult:
    selective = compute_selective_deltas(model)
    noise = torch.randn(NUM_TOKENS, 1, generator=torch.Generator().manual_seed(0))
    square_wave = torch.arange(NUM_TOKENS)[:, None].mul(2 * math.pi / 48).sin().sign()
    signal = (square_wave + 0.5 * noise).expand(-1, NUM_CHANNELS)
    impulse_response = _run_recurrent_kernel(torch.eye(NUM_TOKENS, 1).expand(-1, NUM_CHANNELS), options)
    recurrent = _run_recurrent_kernel(signal, options)
    convolved, _ = scan_by_convolution(torch.zeros_like(A), signal, DELTA, A, B, C)
    rows = []
    for channel in CHANNEL_COLORS:
        magnitudes = impulse_response[:, channel].abs()
        rows.append(
            {
                "channel": channel,
                "delta": DELTA[channel].item(),
                "memory_tokens": int((magnitudes >= 0.1 * magnitudes.max()).nonzero().max()),
                "largest_output": recurrent[:, channel].abs().max().item(),
                "largest_difference": (recurrent - convolved)[:, channel].abs().max().item(),
            }
        )
    mean_deltas = zip(selective.token_labels, selective.deltas.mean(1).tolist(), strict=True)
    return StudyResult(
        title="S4: the server's recurrent kernel against the convolution",
        rows=rows,
        columns={
            "channel": Column("Channel", str),
            "delta": Column("Δ", "{:.4f}".format),
            "memory_tokens": Column("Tokens until an\nimpulse is at 10%", str),
            "largest_output": Column("Max\noutput", "{:.3f}".format),
            "largest_difference": Column("Max\ndifference", "{:.1e}".format),
        },
        note=f"S4's Δ is the same for every token. The selective mixer's ({selective.source}), "
        "as the mean of its channels:\n" + "  ".join(f"{label!r} {mean:.4f}" for label, mean in mean_deltas),
        figure=_plot_results(impulse_response, recurrent, convolved, selective),
    )


def _run_recurrent_kernel(inputs: Tensor, options: ModelOptions) -> Tensor:
    """Return C·h [num_tokens, num_channels]: the scan's output with no skip term, and with the gate divided out."""
    gate = torch.ones(NUM_CHANNELS)
    zeros = torch.zeros(NUM_CHANNELS)

    def create_operation(ops: Ops, cache: LayerCacheRef) -> Operation:
        scan = ops.prepare_scan(ScanSpec(config=S4_CONFIG, cache=cache, A=A, D=zeros, dt_bias=DELTA.expm1().log()))
        dt, b, c, z = map(ops.prepare_constant, (zeros, B, C, gate))
        return lambda x: ops.scan(x, dt, b, c, z, scan)

    model = SingleOpModel(S4_CONFIG, create_operation, inputs, NUM_CHANNELS, options)
    model.allocate_memory()
    return model.compute_outputs() / F.silu(gate)


def compute_selective_deltas(model: str | None) -> SelectiveDeltas:
    """Return Δ for each token of `SENTENCE`, in the middle SSM layer of `model` or else in a random Mamba layer."""
    labels = SENTENCE.split()
    token_ids = [labels.index(word) for word in labels]
    if model:
        directory = fetch_checkpoint(model, weights=True, tokenizer=True)
        config = read_config(directory)
        ssm_indices = [index for index, mixer in enumerate(config.mixers) if isinstance(mixer, SSMConfig)]
        if not ssm_indices:
            raise UserError(f"{model} has no state-space layer; name a Mamba checkpoint, or leave out --model")
        if tokenizer := load_tokenizer(directory):
            token_ids = encode_text(tokenizer, config, SENTENCE)
            labels = [tokenizer.format_token(token_id).strip() for token_id in token_ids]
        else:
            labels = list(map(str, token_ids))
        mixer_index = ssm_indices[len(ssm_indices) // 2]
        recorder = ActivationRecorder(config, mixer_index, token_ids, directory)
        source = f"layer {mixer_index} of {model}"
    else:
        mamba = SSMConfig(kind="mamba", num_channels=32, state_size=STATE_SIZE, conv_kernel=4, dt_rank=2)
        config = build_single_layer_config(mamba, hidden_size=32, vocab_size=len(labels))
        recorder = ActivationRecorder(config, 0, token_ids)
        source = "random weights"
    spec = recorder.scan_spec
    deltas = F.softplus(recorder.inputs + spec.dt_bias.float()).clamp(*spec.config.dt_limits)
    return SelectiveDeltas(token_labels=labels, deltas=deltas, source=source)


def _plot_results(impulse_response: Tensor, recurrent: Tensor, convolved: Tensor, selective: SelectiveDeltas) -> Figure:
    figure, (impulse_axes, signal_axes, *bottom_axes) = plots.create_panels(2, 2)
    for channel, color in CHANNEL_COLORS.items():
        relative_response = impulse_response[:, channel] / impulse_response[0, channel]
        impulse_axes.plot(relative_response, color=color, label=f"Δ = {DELTA[channel]:.2g}")
        signal_axes.plot(convolved[:, channel], color=color, linewidth=4, alpha=0.3)
        signal_axes.plot(recurrent[:, channel], ".", color=color, markersize=2.5)
    impulse_axes.set(title="S4's impulse response, relative to its start", xlabel="Tokens since the impulse")
    impulse_axes.legend()
    signal_axes.plot([], color=plots.MUTED, linewidth=4, alpha=0.3, label="Convolution by FFT")
    signal_axes.plot([], ".", color=plots.MUTED, label="Recurrent kernel")
    signal_axes.set(title="S4's two forms on a noisy square wave", xlabel="Token")
    signal_axes.margins(y=0.2)
    signal_axes.legend(loc="upper right", ncols=2)
    for axes in bottom_axes:
        axes.remove()
    _plot_deltas(figure.add_subplot(impulse_axes.get_gridspec()[1, :]), selective)  # type: ignore[index]
    return figure


def _plot_deltas(axes: Axes, selective: SelectiveDeltas) -> None:
    lower, upper = selective.deltas.quantile(torch.tensor([0.25, 0.75]), dim=1)
    positions = range(len(selective.token_labels))
    range_label = "Interquartile range of the channels"
    axes.bar(positions, upper - lower, bottom=lower, width=0.5, color=plots.BLUE, alpha=0.2, label=range_label)
    axes.plot(selective.deltas.mean(1), "o-", color=plots.BLUE, label="Mean")
    axes.set_xticks(positions, selective.token_labels)
    axes.set_title(f"The selective mixer's Δ for each token ({selective.source})", wrap=True)
    axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    axes.grid(axis="x", visible=False)
    axes.legend(loc="upper right", ncols=2)
