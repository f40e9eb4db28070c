"""The delta rule, short convolutions, shared and latent KV, and experts, each alone against the reference back end."""

import pytest
import torch

pytest.importorskip("triton")

from llama.backends.cuda.ops import attention
from llama.backends.op_specs import LinearSpec
from llama.config import RoutingConfig
from tests.cuda import op_cases
from tests.cuda.op_runner import assert_ops_match_reference, create_cuda_backend, make_tensor, run_ops
from tests.utils.checkpoint import VOCAB
from tests.utils.engine import make_prompt
from tests.utils.fake_devices import requires_gpu

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")]

SHORT_STEPS = ([9, 1], [3, 1], [1, 1], [1])
GPU_STEPS = ([150, 1, 70], [90, 1, 1], [1, 1, 1], [1], [1] * 40)
GROUPED_ROUTING = RoutingConfig(
    num_experts=18, top_k=3, scoring="sigmoid", num_groups=3, top_groups=2, num_group_scores=2
)


def test_delta_rule_matches_reference():
    assert_ops_match_reference(*op_cases.make_delta_rule_case(2, 4, 6, 20))


def test_delta_rule_is_accurate_for_nearly_equal_keys():
    """With β near 1, these make the chunk's triangular system as ill-conditioned as it can be."""
    case = op_cases.make_delta_rule_case(1, 1, 16, 40)
    case.embedding[:, :32] = 1 + 0.01 * case.embedding[:, :32]
    case.embedding[:, -1] = 9
    assert_ops_match_reference(*case, steps=([64], [1]))


def test_convolution_without_activation_matches_reference():
    assert_ops_match_reference(*op_cases.make_short_convolution_case(21))


@pytest.mark.parametrize(("kv_dtype", "tolerance"), [("float32", 1e-4), ("int8", 0.01)])
def test_shared_kv_matches_reference(kv_dtype, tolerance):
    case = op_cases.make_shared_kv_case(2, 1, 12, kv_dtype=kv_dtype)
    assert_ops_match_reference(*case, SHORT_STEPS, tolerance)


def test_latent_attention_matches_reference(monkeypatch):
    monkeypatch.setattr(attention, "MAX_LATENT_GROUP_SIZE", 2)  # so that several programs read the one stored head
    monkeypatch.setattr(attention, "MIN_SPLIT_KEYS", 16)
    assert_ops_match_reference(*op_cases.make_latent_case(4, 10, 6, 24))


def test_latent_attention_in_a_window_matches_reference():
    assert_ops_match_reference(*op_cases.make_latent_case(3, 8, 4, 20, window=5, sinks=2), SHORT_STEPS)


@pytest.mark.parametrize(
    ("routing", "gate", "weights", "tolerance"),
    [
        (RoutingConfig(num_experts=3, top_k=2, normalizes=False), "gelu_tanh_and_mul", "auto", 1e-4),
        (GROUPED_ROUTING, "relu2", "auto", 1e-4),
        (RoutingConfig(num_experts=8, top_k=1, num_groups=2), "silu_and_mul", "int8", 0.08),
    ],
    ids=["softmax", "groups", "int8"],
)
def test_experts_match_reference(routing, gate, weights, tolerance):
    case = op_cases.make_experts_case(op_cases.make_experts_spec(routing, 36, 20, gate))
    assert_ops_match_reference(*case, ([27], [1, 1], [1]), tolerance, weights)


def test_float32_output_of_a_float16_projection_is_not_rounded():
    spec = LinearSpec(weight=make_tensor(6, 32).half(), bias=make_tensor(6).half(), has_float32_output=True)

    def build_forward(ops, move):
        op = ops.prepare_linear(move(spec))
        return lambda x: ops.linear(x, op)

    assert_ops_match_reference(build_forward, make_tensor(VOCAB, 32).half(), steps=([3], [1]), tolerance=1e-5)


def test_experts_with_equal_scores_are_selected_by_index():
    case = op_cases.make_experts_case(op_cases.make_experts_spec(RoutingConfig(num_experts=6, top_k=2), 16, 16))
    case.embedding[:, 16:] = case.embedding[:, 16:].sign()
    assert_ops_match_reference(*case, ([7],))


@pytest.mark.parametrize("num_tokens", [1, 3])
def test_unselected_experts_are_not_read_and_non_finite_logits_affect_only_their_row(num_tokens):
    spec = op_cases.make_experts_spec(RoutingConfig(num_experts=4, top_k=2), 16, 16)
    spec.up[2:] = torch.nan
    case = op_cases.make_experts_case(spec)
    case.embedding[:, 18:] = -20
    case.embedding[make_prompt(1)[0], 19] = -torch.inf
    outputs = run_ops(create_cuda_backend(), *case, ([num_tokens], [num_tokens]))
    assert outputs[0].isnan().all()
    assert outputs[1:].isfinite().all()


@requires_gpu
@pytest.mark.parametrize("name", op_cases.PUBLISHED_SHAPES)
def test_bfloat16_at_a_published_shape_matches_reference(name):
    tolerance = 0.5 if name == "int4_kv" else 0.05  # rounding to bfloat16 changes some of the 4-bit codes
    assert_ops_match_reference(*op_cases.PUBLISHED_SHAPES[name](), GPU_STEPS, tolerance=tolerance)
