"""Sampling, greedy decoding, beam search and Monte Carlo continuations, against unbatched decoding."""

import numpy as np
import pytest
import torch

from duelcap.actors import monte_carlo
from duelcap.corpus.vocabulary import END, PAD, START
from duelcap.learner.objectives import TrainingBatch
from duelcap.ops.ragged import RaggedIndex

GENERATOR_KINDS = pytest.mark.parametrize("kind", ["updown", "glra", "transformer"])
IMAGE_IDS = np.arange(6)


def encode_images(components, image_ids=IMAGE_IDS):
    return components.generator.encode_images(components.loader.load_images(image_ids))


def compute_next_token_probabilities(context, image_index, prefix):
    """Decode `prefix` from the initial state, and return {token id: probability} for the next token."""
    rows = RaggedIndex(torch.tensor([image_index]), context.image_count)
    state = context.init_state(rows)
    for token_id in [START, *prefix]:
        probabilities, (_, state, _) = context.decode_step(rows, torch.tensor([token_id]), state)
    token_ids = context.get_token_ids(rows.image_indices, torch.arange(probabilities.shape[1])).tolist()
    return {token_id: p for token_id, p in zip(token_ids, probabilities[0].tolist()) if p > 0}


@GENERATOR_KINDS
@pytest.mark.usefixtures("bfloat16_emulation")
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_log_ratio_is_zero_without_policy_lag(make_components, ragged_corpus, kind, precision, tolerance):
    # Dropout and temperature must apply equally in the actor and the learner.
    overrides = f"generator={{kind: {kind}, guidance: 5, dropout: 0.5}}", "rl.temperature=0.7", f"precision={precision}"
    components = make_components(ragged_corpus, "idgan", *overrides)
    rollout = components.generate_rollout(IMAGE_IDS)
    assert (rollout.tokens >= ragged_corpus.vocabulary.output_vocab_size).any(), "the rollout has no copied rare word"
    assert not np.isin(rollout.tokens, range(PAD + 1, END)).any()
    components.learner.begin_stage("rl", reset_state=True)
    metrics = components.learner.update_models(TrainingBatch(IMAGE_IDS, rollout, 0), lr_multiplier=1)
    assert metrics["log_ratio"] < tolerance


@torch.no_grad()
@GENERATOR_KINDS
def test_greedy_decoding_selects_mode_of_normalized_copy_mixture(make_components, ragged_corpus, kind):
    components = make_components(ragged_corpus, "idgan", f"generator.kind={kind}")
    context = encode_images(components)
    for image_index, caption in enumerate(components.generate_rollout(IMAGE_IDS).greedy_tokens):
        for t, token_id in enumerate(caption[caption != PAD].tolist()):
            probabilities = compute_next_token_probabilities(context, image_index, caption[:t].tolist())
            assert sum(probabilities.values()) == pytest.approx(1, abs=1e-5)
            assert token_id == max(probabilities, key=probabilities.get)


@torch.no_grad()
def test_empty_guidance_disables_copying(make_components, ragged_corpus):
    components = make_components(ragged_corpus, "idgan")
    images = components.loader.load_images(IMAGE_IDS)
    context = components.generator.encode_images(images._replace(guidance=torch.zeros_like(images.guidance)))
    probabilities = compute_next_token_probabilities(context, 0, [])
    assert set(probabilities) == set(range(END, ragged_corpus.vocabulary.output_vocab_size))
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-5)


@torch.no_grad()
@GENERATOR_KINDS
def test_log_probs_are_invariant_to_batch_padding(make_components, ragged_corpus, kind):
    components = make_components(ragged_corpus, "idgan", f"generator.kind={kind}")

    def compute_log_probs(image_ids, padding_length):
        context = encode_images(components, image_ids)
        captions = ragged_corpus.load_consensus_captions(image_ids[:, None], 10)
        tokens = torch.from_numpy(np.pad(captions, ((0, 0), (0, 0), (0, padding_length))))
        return components.generator.compute_log_probs(context, tokens).log_probs[..., :10]

    unbatched = torch.cat([compute_log_probs(IMAGE_IDS[i : i + 1], 0) for i in IMAGE_IDS])
    torch.testing.assert_close(compute_log_probs(IMAGE_IDS, 7), unbatched, atol=1e-4, rtol=1e-4)


def run_reference_beam_search(context, image_index, beam_width, max_length):
    beams, finished = [(0.0, [])], []
    for t in range(max_length):
        candidates = [
            (score + np.log(p), [*prefix, token_id])
            for score, prefix in beams
            for token_id, p in compute_next_token_probabilities(context, image_index, prefix).items()
            if prefix or token_id != END
        ]
        selected = sorted(candidates, reverse=True)[:beam_width]
        beams = [beam for beam in selected if beam[1][-1] != END and t < max_length - 1]
        finished += [beam for beam in selected if beam not in beams]
    return max(finished)[1]


@torch.no_grad()
@GENERATOR_KINDS
@pytest.mark.parametrize(("beam_width", "max_length"), [(1, 6), (3, 6), (40, 2)])
def test_beam_search_matches_unbatched_reference(make_components, ragged_corpus, kind, beam_width, max_length):
    components = make_components(ragged_corpus, "idgan", f"generator.kind={kind}")
    components.models.parameters["generator"].flat.mul_(3)  # lowers the entropy, so that captions differ by image
    context = encode_images(components)
    actual = components.generator.beam_search(context, beam_width, max_length).tolist()
    for image_index in IMAGE_IDS:
        expected = run_reference_beam_search(context, image_index, beam_width, max_length)
        assert actual[image_index] == expected + [PAD] * (max_length - len(expected))


@torch.no_grad()
def test_continuations_preserve_prefix_for_any_chunk_size(make_components, ragged_corpus, monkeypatch):
    components = make_components(ragged_corpus, "scgan", "rl.samples=2")
    captions = torch.from_numpy(components.generate_rollout(IMAGE_IDS).tokens).long()
    context = encode_images(components)

    def sample_continuations():
        rng = np.random.default_rng(0)
        return monte_carlo.sample_continuations(components.generator, context, captions, 3, rng, context.device)

    completed = sample_continuations()
    monkeypatch.setattr(monte_carlo, "MAX_CHUNK_ROWS", 7)
    assert torch.equal(completed, sample_continuations())
    for k in range(completed.shape[2]):
        assert (completed[:, :, k, :, : k + 1] == captions[:, :, None, : k + 1]).all()
    assert (((completed == END).sum(4) == 1) | (completed != PAD).all(4)).all()
    assert (completed[:, :, 0] != completed[:, :, 0, :1]).any()


@torch.no_grad()
def test_transformer_decodes_past_its_position_table(make_components, ragged_corpus):
    components = make_components(ragged_corpus, "best")
    generator, length = components.generator, 270
    assert len(generator.position_embedding) == 128
    generator.output_bias[0] = -100  # the logit of END
    context = encode_images(components, np.arange(1))
    uniforms = torch.rand(1, length, generator=torch.Generator().manual_seed(0))
    tokens, log_probs = generator.sample(context, RaggedIndex.create_uniform(1, 1, context.device), uniforms)
    assert (tokens != PAD).all()
    teacher_forced = generator.compute_log_probs(context, tokens[None]).log_probs[0]
    torch.testing.assert_close(teacher_forced, log_probs, atol=1e-4, rtol=0)
    embeddings = generator._embed_positions(length)
    assert torch.equal(embeddings[:128], generator.position_embedding) and torch.pdist(embeddings).min() > 0.5
