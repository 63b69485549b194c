"""The models against reference implementations in the papers' notation: one image, caption and step at a time."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from duelcap.corpus.vocabulary import END, PAD, START, UNK
from duelcap.models.glra import compute_adjacency, compute_relation_features


def apply_linear(layer, x):
    return F.linear(x, layer.weight, layer.bias)


def apply_lstm_cell(gates, c):
    i, f, g, o = gates.chunk(4)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def apply_attention(layer, query, values):
    q = apply_linear(layer.q_proj, query)
    scores = torch.stack([layer.score_weight @ (q + apply_linear(layer.k_proj, v)).tanh() for v in values])
    return scores.softmax(0) @ values


def embed_token(embedding, w):
    return embedding.weight[w if w < len(embedding.weight) else UNK]


def normalize_features(normalizer, x):
    return (x.float() - normalizer.mean) / normalizer.std


def project_regions(G, images, b):
    n = images.counts[b]
    regions = normalize_features(G.region_proj.normalizer, images.regions[b, :n])
    return apply_linear(G.region_proj.linear, torch.cat([regions, 4 * images.boxes[b, :n] - 2], 1))


def encode_text(lstm, token_ids):
    h = c = torch.zeros(lstm.hidden_proj.in_features)
    states = []
    for w in token_ids:
        gates = apply_linear(lstm.input_proj, embed_token(lstm.embedding, w)) + apply_linear(lstm.hidden_proj, h)
        h, c = apply_lstm_cell(gates, c)  # Eq. 1 and 14
        states.append(h)
    return states


def encode_guidance(G, images, b):
    captions = [[w for w in row if w > END] for row in images.guidance[b].tolist()]
    states = [g for caption in captions for g in encode_text(G.guidance.lstm, caption)]
    return [w for caption in captions for w in caption], torch.stack(states)


def compute_token_probability(G, h, w, guidance):
    generated = (G.get_output_weight() @ h + G.output_bias).softmax(0)  # Eq. 9
    p = generated[w - END] if w - END < len(generated) else torch.tensor(0.0)
    if not G.copy_head:
        return p
    token_ids, H_g = guidance
    attended = apply_attention(G.copy_head.attention, h, H_g)  # Eq. 10
    pointer = apply_linear(G.copy_head.pointer_proj, torch.cat([h, attended]))
    positions, gate = (H_g @ pointer[:-1]).softmax(0), pointer[-1].sigmoid()  # Eq. 11 and 12
    return (1 - gate) * p + gate * sum(positions[i] for i, token_id in enumerate(token_ids) if token_id == w)  # Eq. 13


def forward_updown(G, images, b, inputs, guidance):
    z_init = project_regions(G, images, b).relu()
    context = [apply_linear(G.pooled_proj, normalize_features(G.pooled_normalizer, images.pooled[b])).relu()]
    if guidance:
        g_mean = guidance[1].mean(0)
        context += [apply_attention(G.guidance_attention, g_mean, z_init), g_mean]  # Eq. 3
    W = torch.cat([G.attention_lstm_proj.weight, G.context_proj.weight, G.input_proj.weight], 1)
    h1 = c1 = h2 = c2 = torch.zeros(G.settings.width)
    for w in inputs:
        x = torch.cat([h2, h1, *context, embed_token(G.embedding, w).relu()])  # Eq. 4
        h1, c1 = apply_lstm_cell(W @ x + G.context_proj.bias, c1)  # Eq. 5
        attended = apply_attention(G.attention, h1, z_init)  # Eq. 6
        h2, c2 = apply_lstm_cell(apply_linear(G.language_lstm_proj, torch.cat([attended, h1, h2])), c2)  # Eq. 7 and 8
        yield h2


def compute_iou(a, b):
    intersection = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return intersection / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection)


def compute_reference_relations(F_l, boxes, K):
    boxes, relations = boxes.tolist(), []
    centres = [((b[0] + b[2]) / 2, (b[1] + b[3]) / 2) for b in boxes]
    for i in range(len(F_l)):
        others = [j for j in range(len(F_l)) if j != i]
        nearest = sorted(others, key=lambda j: (-compute_iou(boxes[i], boxes[j]), math.dist(centres[i], centres[j])))[
            :K
        ]
        f = [(F_l[i] @ F_l[j] / math.sqrt(F_l.shape[1])).exp() for j in nearest]  # Eq. 3
        relations.append(sum((f_j / sum(f) * F_l[j] for f_j, j in zip(f, nearest)), torch.zeros_like(F_l[i])))  # Eq. 4
    return torch.stack(relations)


def forward_glra(G, images, b, inputs, guidance):
    n = images.counts[b]
    grid = normalize_features(G.grid_normalizer, images.regions[b, :n])
    a = apply_linear(G.pool_score_proj, apply_linear(G.pool_proj, grid).relu())[:, 0].softmax(0)  # Eq. 2
    pooled = normalize_features(G.pooled_normalizer, images.pooled[b])
    V_g = apply_linear(G.pool_value_proj, torch.cat([a @ grid, pooled])).relu()
    V_g = torch.cat([V_g, guidance[1].mean(0)]) if guidance else V_g
    F_l = project_regions(G, images, b).relu()
    regions = F_l + compute_reference_relations(F_l, images.boxes[b, :n], G.settings.neighbours)
    h_g = c_g = h_r = c_r = torch.zeros(G.settings.width)
    for w in inputs:
        x_g, x_r = apply_linear(G.input_proj, embed_token(G.embedding, w).relu()).chunk(2)
        V_r = apply_attention(G.attention, h_r, regions)  # Eq. 5 and 6
        global_gates = x_g + apply_linear(G.context_proj, V_g) + apply_linear(G.global_lstm_proj, h_g)
        h_g, c_g = apply_lstm_cell(global_gates, c_g)  # Eq. 7
        h_r, c_r = apply_lstm_cell(x_r + apply_linear(G.local_lstm_proj, torch.cat([V_r, h_r])), c_r)
        yield torch.cat([h_g, h_r])


def apply_multihead_attention(q, k, v, is_causal):
    q, k, v = (x.unflatten(1, (-1, 64)).transpose(0, 1) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal).transpose(0, 1).flatten(1)


def forward_transformer(G, images, b, inputs, guidance):
    memory = project_regions(G, images, b)
    memory = G.memory_norm(torch.cat([memory, apply_linear(G.guidance_proj, guidance[1])]) if guidance else memory)
    x = torch.stack([embed_token(G.embedding, w) for w in inputs]) * math.sqrt(G.settings.width)
    x = x + G.position_embedding[: len(inputs)]
    x = x + apply_linear(G.pooled_proj, normalize_features(G.pooled_normalizer, images.pooled[b]))
    for layer in G.layers:
        q, k, v = apply_linear(layer.qkv_proj, layer.norms[0](x)).chunk(3, 1)
        x = x + apply_linear(layer.self_out_proj, apply_multihead_attention(q, k, v, is_causal=True))
        q = apply_linear(layer.cross_q_proj, layer.norms[1](x))
        k, v = apply_linear(layer.cross_kv_proj, memory).chunk(2, 1)
        x = x + apply_linear(layer.cross_out_proj, apply_multihead_attention(q, k, v, is_causal=False))
        x = x + apply_linear(layer.down_proj, apply_linear(layer.up_proj, layer.norms[2](x)).relu())
    return G.norm(x)


REFERENCE_DECODERS = {"updown": forward_updown, "glra": forward_glra, "transformer": forward_transformer}


@pytest.mark.parametrize(("recipe", "guidance_count"), [("scst", 0), ("idgan", 3)])
@pytest.mark.parametrize(("kind", "hidden_size"), [("updown", 64), ("glra", 64), ("transformer", 128)])
def test_teacher_forcing_matches_equations(make_components, ragged_corpus, kind, hidden_size, recipe, guidance_count):
    override = f"generator={{kind: {kind}, width: {hidden_size}, neighbours: 3, guidance: {guidance_count}}}"
    components = make_components(ragged_corpus, recipe, override)
    G, image_ids = components.generator, np.arange(4)
    images, references = components.loader.load_images(image_ids), ragged_corpus.load_references(image_ids, 10)
    # Retrieved captions add copyable rare words, and a modified reference adds a shared prefix.
    tokens = torch.from_numpy(np.concatenate([references[:, :3], components.loader.retrieve_captions(image_ids, 3)], 1))
    tokens = torch.cat([tokens, tokens[:, :1].index_fill(2, torch.tensor([1]), END + 1)], 1)
    assert (tokens >= ragged_corpus.vocabulary.output_vocab_size).any()
    expected = torch.zeros(tokens.shape)
    for b in range(len(image_ids)):
        guidance = encode_guidance(G, images, b) if guidance_count else None
        for s, row in enumerate(tokens[b].tolist()):
            if row := [w for w in row if w != PAD]:
                for t, h in enumerate(REFERENCE_DECODERS[kind](G, images, b, [START, *row[:-1]], guidance)):
                    p = compute_token_probability(G, h, row[t], guidance)
                    expected[b, s, t] = p.log() if p > 0 else 0

    actual = G.compute_log_probs(G.encode_images(images), tokens)
    torch.testing.assert_close(actual.log_probs, expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(actual.mask, expected != 0)
    weights = torch.randn(tokens.shape, generator=torch.Generator().manual_seed(0))
    names, parameters = zip(*G.named_parameters())
    gradients = (torch.autograd.grad((x * weights).sum(), parameters) for x in (actual.log_probs, expected))
    torch.testing.assert_close(*(dict(zip(names, values)) for values in gradients), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("K", [1, 3, 15])  # 15 exceeds every region count
def test_relation_features_match_equations(K):
    torch.manual_seed(K)
    counts, regions, corners = torch.tensor([1, 2, 5, 9]), torch.randn(4, 9, 8), torch.rand(4, 9, 2) * 0.7
    boxes = torch.cat([corners, corners + torch.rand(4, 9, 2) * 0.3 + 0.01], 2)
    actual = compute_relation_features(regions, compute_adjacency(boxes, counts, K))
    for b, n in enumerate(counts):
        torch.testing.assert_close(actual[b, :n], compute_reference_relations(regions[b, :n], boxes[b, :n], K))


def test_ranker_score_is_cosine_of_mean_state(make_components, ragged_corpus):
    ranker = make_components(ragged_corpus, "idgan").models.reward_models["ranker"]
    pooled = ragged_corpus.pooled([0, 1])
    tokens = torch.from_numpy(ragged_corpus.load_consensus_captions(np.arange(6).reshape(2, 3), 10))
    actual = ranker(pooled, tokens)
    for b, s in np.ndindex(2, 3):
        o = torch.stack(encode_text(ranker.encoder, [w for w in tokens[b, s].tolist() if w != PAD])).mean(0)  # Eq. 14
        image = apply_linear(ranker.image_proj, normalize_features(ranker.pooled_normalizer, pooled[b]))
        cosine = F.cosine_similarity(apply_linear(ranker.text_proj, o), image, 0)
        torch.testing.assert_close(actual[b, s], cosine / 0.1, atol=1e-3, rtol=1e-3)


def test_discriminator_encoder_matches_max_pooled_convolutions(make_components, ragged_corpus):
    encoder = make_components(ragged_corpus, "scgan").models.reward_models["discriminator"].encoder
    tokens = torch.from_numpy(ragged_corpus.load_consensus_captions(np.arange(6), 10))
    for row, actual in zip(tokens.tolist(), encoder(tokens)):
        expected = []
        for kernel_size, filters in enumerate(encoder.filters, 1):
            padded_ids = [PAD] * (kernel_size - 1) + [w for w in row if w != PAD]
            x = torch.stack([embed_token(encoder.embedding, w) for w in padded_ids])
            kernel = filters.weight.view(len(filters.weight), kernel_size, -1).mT
            expected.append(F.conv1d(x.T[None], kernel, filters.bias)[0].relu().amax(1))  # Eq. 21
        torch.testing.assert_close(actual, torch.cat(expected), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["classifier", "ranker", "discriminator"])
def test_caption_embedding_is_invariant_to_batch_padding(make_components, ragged_corpus, name):
    model = make_components(ragged_corpus, "idgan", "reward.discriminator=1").models.reward_models[name]
    tokens = torch.from_numpy(ragged_corpus.load_consensus_captions(np.arange(8), 30))
    for row, expected in zip(tokens, model.embed_captions(tokens)):
        torch.testing.assert_close(model.embed_captions(row[row != PAD][None])[0], expected, atol=1e-5, rtol=1e-5)
