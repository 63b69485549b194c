"""The fused CPU kernels against torch, in both precisions and at sizes that are not a multiple of the SIMD width."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from duelcap.ops import functional
from duelcap.ops.linear import Linear
from duelcap.ops.prefix_tree import PrefixTree

PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])


def assert_matches_reference(kernel, reference, shapes, dtype, tolerance, scale=1.0):
    """Compare the outputs and input gradients of `kernel` in `dtype` with those of `reference` in float32."""
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) * scale).to(dtype) for shape in shapes]
    results = []
    for function, input_dtype in ((kernel, dtype), (reference, torch.float32)):
        leaves = [x.to(input_dtype).clone().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        total = sum((out.float() * torch.arange(out.numel()).view(out.shape).cos().round()).sum() for out in outputs)
        results.append([x.float() for x in (*outputs, *torch.autograd.grad(total, leaves))])
    torch.testing.assert_close(*results, atol=tolerance * scale, rtol=tolerance)


@PRECISIONS
@pytest.mark.parametrize("scale", [1, 30])
def test_lstm_cell_matches_torch(dtype, tolerance, scale):
    def compute_reference(input_gates, recurrent_gates, cell):
        state = torch.zeros(5, 37), cell
        return torch.lstm_cell(input_gates + recurrent_gates, state, torch.eye(148), torch.zeros(148, 37))

    shapes = [(5, 148), (5, 148), (5, 37)]
    assert_matches_reference(functional.apply_lstm_cell, compute_reference, shapes, dtype, tolerance, scale)


@PRECISIONS
@pytest.mark.parametrize(("column_count", "scale"), [(1, 1), (31, 1), (333, 40)])
def test_gather_log_probs_matches_log_softmax(dtype, tolerance, column_count, scale):
    rows, columns = torch.tensor([0, 0, 0, 2, 3]), torch.tensor([7, 7, 0, 30, 2]) % column_count

    def call_kernel(logits):
        return functional.gather_log_probs(logits, rows, columns)

    def compute_reference(logits):
        return logits.log_softmax(1)[rows, columns], logits.log_softmax(1).mean(1)[rows]

    assert_matches_reference(call_kernel, compute_reference, [(4, column_count)], dtype, tolerance, scale)


def test_select_rows_accumulates_bfloat16_gradients_in_float32():
    table = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    functional.select_rows(table, torch.zeros(1024, dtype=torch.int64)).sum().backward()
    assert table.grad.tolist() == [[1024] * 3, [0] * 3]


def test_packed_linear_sums_gradients_over_calls():
    torch.manual_seed(0)
    layer, x = Linear(9, 9), torch.randn(7, 9, requires_grad=True)
    gradients = []
    for apply_layer in (layer.pack_weight(), lambda h: h @ layer.weight.T + layer.bias):
        total = apply_layer(apply_layer(apply_layer(x).tanh()[:5]).tanh()[:2]).square().sum()
        gradients.append(torch.autograd.grad(total, [x, *layer.parameters()]))
    torch.testing.assert_close(*gradients)


def test_sample_tokens_follows_probabilities():
    probabilities = torch.tensor([[0.1, 0.0, 0.35, 0.15, 0.4]])
    uniforms = (torch.arange(1000) + 0.5) / 1000
    samples = functional.sample_tokens(probabilities, torch.zeros(1000, dtype=torch.int64), uniforms)
    assert samples.bincount().tolist() == [100, 0, 350, 150, 400]
    assert functional.sample_tokens(probabilities, None, torch.tensor([-1.0])).item() == 4


def test_dropout_preserves_mean_with_independent_masks():
    torch.manual_seed(0)
    x, dropout = torch.ones(300, 301), functional.Dropout(0.3)
    output = dropout(x)
    assert (output == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert output.mean().item() == pytest.approx(1, abs=0.01)
    assert ((output == 0) & (dropout(x) == 0)).float().mean().item() == pytest.approx(0.09, abs=0.01)


def test_dropout_backward_reuses_forward_mask():
    x = torch.ones(300, 301, requires_grad=True)
    output = functional.Dropout(0.3)(x)
    assert torch.equal(torch.autograd.grad(output.sum(), x)[0], output)


def test_kernel_launch_preserves_torch_thread_count():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        functional.compute_softmax(torch.ones(2, 3))
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(thread_count)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.lists(st.integers(1, 3), max_size=4), min_size=3, max_size=3), min_size=1, max_size=3))
def test_prefix_tree_has_one_node_per_distinct_prefix(images):
    images[0][0] = images[0][0] or [1]
    tokens = torch.tensor([[row + [0] * (4 - len(row)) for row in image] for image in images])
    tree, prefixes, level = PrefixTree.build_shared(tokens, tokens != 0), [], []
    for rows, token_ids, parents in zip(tree.levels, tree.split_levels(tree.token_ids), tree.parents):
        stems = [(image,) for image in rows.image_indices.tolist()] if parents is None else [level[p] for p in parents]
        level = [(*stem, token_id) for stem, token_id in zip(stems, token_ids.tolist())]
        prefixes += level
    expected = {
        (b, s, t): (b, *row[: t + 1])
        for b, image in enumerate(images)
        for s, row in enumerate(image)
        for t in range(len(row))
    }
    assert sorted(prefixes) == sorted(set(expected.values()))
    assert all(prefixes[tree.node_indices[b * 3 + s, t]] == prefix for (b, s, t), prefix in expected.items())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_concatenate_transposed_matches_torch(dtype):
    torch.manual_seed(0)
    parts = [torch.randn(row_count, 131).to(dtype) for row_count in (70, 1, 0, 64)]
    expected = torch.cat([*parts, torch.zeros(3, 131, dtype=dtype)]).T
    assert torch.equal(functional.concatenate_transposed(parts, 3), expected)


def test_hash_rows_distinguishes_single_bit_or_order_changes():
    bits = torch.tensor([[0, 0], [-(2**15), 0], [0, -(2**15)], [-(2**15), -(2**15)], [1, 2], [2, 1], [1, 3], [1, 2]])
    hashes = functional.hash_rows(bits.short().view(torch.bfloat16))
    assert len(set(hashes)) == 7 and hashes[4] == hashes[7]
