"""The multi-head attention kernel and its GPU form, against torch's scaled dot-product attention."""

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from duelcap.ops.multihead_attention import KVCache
from duelcap.ops.prefix_tree import PrefixTree
from duelcap.ops.ragged import RaggedIndex


@pytest.mark.parametrize("method", [KVCache.compute_attention, KVCache.compute_attention_in_torch])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_attention_matches_torch(method, dtype, tolerance):
    torch.manual_seed(0)
    image_indices, mask = torch.tensor([0, 0, 0, 2, 3, 3]), torch.rand(6, 7) < 0.6
    mask[:, 3] = True
    query, keys_values = (torch.randn(shape).to(dtype).requires_grad_() for shape in ((6, 128), (4, 7, 256)))
    keys, values = keys_values.float()[image_indices].view(6, 7, 2, 2, 64).permute(2, 0, 3, 1, 4)
    expected = scaled_dot_product_attention(query.float().view(6, 2, 1, 64), keys, values, mask[:, None, None])
    actual, weights = method(KVCache(keys_values), query, RaggedIndex(image_indices, 4), mask)
    signs = torch.randn(6, 128).sign()
    results = [
        [part.float() for part in (output, *torch.autograd.grad((output * signs).sum(), [query, keys_values]))]
        for output in (actual, expected.flatten(1))
    ]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close((weights * mask[:, None]).sum(2), torch.ones(6, 2))


def test_static_shape_teacher_forcing_matches_prefix_sharing(make_components, ragged_corpus, monkeypatch):
    components, image_ids = make_components(ragged_corpus, "best", "generator.guidance=2"), np.arange(5)
    tokens, generator = torch.from_numpy(ragged_corpus.load_references(image_ids, 10)), components.generator

    def compute_gradients():
        context = generator.encode_images(components.loader.load_images(image_ids))
        log_probs = generator.compute_log_probs(context, tokens).log_probs
        return log_probs, torch.autograd.grad(log_probs.sum(), list(generator.parameters()))

    expected = compute_gradients()
    monkeypatch.setattr(PrefixTree, "from_tokens", lambda tokens, _: PrefixTree.build_unshared(tokens))
    monkeypatch.setattr(KVCache, "compute_attention", KVCache.compute_attention_in_torch)
    torch.testing.assert_close(compute_gradients(), expected, atol=1e-3, rtol=1e-3)
