"""Fused CPU loops for the steps that eager torch spends most of its time on."""

from typing import Any

import numpy as np
from numba import njit, prange

from .intrinsics import JIT_OPTIONS, exp, f32, hash_to_uniform, load_float32, round_to_storage, sigmoid, tanh

Array = Any
HEAD_DIM = 64
TILE_SIZE = 64
parallel_kernel = njit(parallel=True, cache=True, nogil=True, **JIT_OPTIONS)
serial_kernel = njit(cache=True, nogil=True, **JIT_OPTIONS)
inline_function = njit(forceinline=True, **JIT_OPTIONS)


@serial_kernel
def _compute_gates(input_gates: Array, recurrent_gates: Array, out: Array) -> None:
    width = len(out) // 4
    for j in range(len(out)):
        total = load_float32(input_gates[j]) + load_float32(recurrent_gates[j])
        is_candidate = (j >= 2 * width) & (j < 3 * width)
        activation = sigmoid(total + total if is_candidate else total)
        out[j] = activation + activation - f32(1) if is_candidate else activation


@parallel_kernel
def compute_lstm_cell(input_gates: Array, recurrent_gates: Array, cell: Array, hidden: Array, next_cell: Array) -> None:
    rows, width = cell.shape
    for r in prange(rows):
        gates = np.empty((4, width), f32)
        _compute_gates(input_gates[r], recurrent_gates[r], gates.reshape(-1))
        for j in range(width):
            cell_value = gates[1, j] * load_float32(cell[r, j]) + gates[0, j] * gates[2, j]
            next_cell[r, j] = round_to_storage(cell_value, next_cell)
            hidden[r, j] = round_to_storage(gates[3, j] * tanh(cell_value), hidden)


@parallel_kernel
def compute_lstm_cell_gradients(
    input_gates: Array,
    recurrent_gates: Array,
    cell: Array,
    d_hidden: Array,
    d_next_cell: Array,
    d_gates: Array,
    d_cell: Array,
) -> None:
    rows, width = cell.shape
    for r in prange(rows):
        gates = np.empty((4, width), f32)
        flat = gates.reshape(-1)
        _compute_gates(input_gates[r], recurrent_gates[r], flat)
        for j in range(width):
            input_gate, forget_gate, candidate, output_gate = gates[0, j], gates[1, j], gates[2, j], gates[3, j]
            previous, d_output = load_float32(cell[r, j]), load_float32(d_hidden[r, j])
            cell_tanh = tanh(forget_gate * previous + input_gate * candidate)
            d_cell_value = load_float32(d_next_cell[r, j]) + d_output * output_gate * (f32(1) - cell_tanh * cell_tanh)
            d_cell[r, j] = round_to_storage(d_cell_value * forget_gate, d_cell)
            gates[0, j] = d_cell_value * candidate * input_gate * (f32(1) - input_gate)
            gates[1, j] = d_cell_value * previous * forget_gate * (f32(1) - forget_gate)
            gates[2, j] = d_cell_value * input_gate * (f32(1) - candidate * candidate)
            gates[3, j] = d_output * cell_tanh * output_gate * (f32(1) - output_gate)
        for j in range(4 * width):
            d_gates[r, j] = round_to_storage(flat[j], d_gates)


@serial_kernel
def _write_softmax(scores: Array, out: Array) -> float:
    """Write the softmax of `scores` to `out`, and return the log of its denominator."""
    lanes = np.full(
        32, load_float32(scores[0]), f32
    )  # independent maxima, which vectorize where one reduction would not
    vectorized_length = len(scores) // 32 * 32
    for start in range(0, vectorized_length, 32):
        block = scores[start : start + 32]
        for j in range(32):
            value = load_float32(block[j])
            lanes[j] = value if value > lanes[j] else lanes[j]
    maximum = lanes.max()
    for j in range(vectorized_length, len(scores)):
        maximum = max(maximum, load_float32(scores[j]))
    total = f32(0)
    for j in range(len(scores)):
        out[j] = exp(load_float32(scores[j]) - maximum)
        total += out[j]
    for j in range(len(scores)):
        out[j] /= total
    return maximum + np.log(total)


@parallel_kernel
def compute_additive_attention(
    query: Array,
    image_indices: Array,
    keys: Array,
    score_weight: Array,
    values: Array,
    counts: Array,
    weights: Array,
    out: Array,
) -> None:
    for r in prange(len(query)):
        b = image_indices[r]
        scores = np.empty(counts[b], f32)
        for n in range(counts[b]):
            score = f32(0)
            for j in range(len(score_weight)):
                score += load_float32(score_weight[j]) * tanh(load_float32(keys[b, n, j]) + load_float32(query[r, j]))
            scores[n] = score
        _write_softmax(scores, weights[r])
        total = np.zeros(values.shape[2], f32)
        for n in range(counts[b]):
            weight = weights[r, n]
            for j in range(len(total)):
                total[j] += weight * load_float32(values[b, n, j])
        for j in range(len(total)):
            out[r, j] = round_to_storage(total[j], out)


@parallel_kernel
def accumulate_additive_attention_gradients(
    query: Array, offsets: Array, keys: Array, score_weight: Array, values: Array, counts: Array, weights: Array,
    d_out: Array, d_query: Array, d_keys: Array, d_scorer: Array, d_values: Array,
) -> None:  # fmt: skip
    """Add to the float32 `d_keys`, `d_scorer` and `d_values`. Each image has one thread."""
    for b in prange(len(keys)):
        d_weights = np.empty(counts[b], f32)
        total = np.empty(len(score_weight), f32)
        for r in range(offsets[b], offsets[b + 1]):
            mean = f32(0)
            for n in range(counts[b]):
                weight, d_weight = weights[r, n], f32(0)
                for j in range(values.shape[2]):
                    d_weight += load_float32(d_out[r, j]) * load_float32(values[b, n, j])
                    d_values[b, n, j] += weight * load_float32(d_out[r, j])
                d_weights[n] = d_weight
                mean += weight * d_weight
            for j in range(len(score_weight)):
                total[j] = 0
            for n in range(counts[b]):
                d_score = weights[r, n] * (d_weights[n] - mean)
                for j in range(len(score_weight)):
                    activation = tanh(load_float32(keys[b, n, j]) + load_float32(query[r, j]))
                    d_sum = d_score * load_float32(score_weight[j]) * (f32(1) - activation * activation)
                    d_scorer[b, j] += d_score * activation
                    d_keys[b, n, j] += d_sum
                    total[j] += d_sum
            for j in range(len(score_weight)):
                d_query[r, j] = round_to_storage(total[j], d_query)


@inline_function
def _compute_head_dot(left: Array, right: Array) -> np.float32:
    total = f32(0)
    for j in range(HEAD_DIM):
        total += load_float32(left[j]) * load_float32(right[j])
    return total


@inline_function
def _add_scaled_head(total: Array, factor: np.float32, vector: Array) -> None:
    for j in range(HEAD_DIM):
        total[j] += factor * load_float32(vector[j])


@inline_function
def _store_row(values: Array, out: Array) -> None:
    for j in range(len(values)):
        out[j] = round_to_storage(values[j], out)


@parallel_kernel
def compute_multihead_attention(
    query: Array, image_indices: Array, keys_values: Array, attention_mask: Array, weights: Array, out: Array
) -> None:
    """A row's result is bitwise independent of its masked keys, so the sampler and the learner agree."""
    width = query.shape[1]
    for r in prange(len(query)):
        entries, key_indices = keys_values[image_indices[r]], np.flatnonzero(attention_mask[r])
        scores, total = np.empty(len(key_indices), f32), np.zeros(width, f32)
        for start in range(0, width, HEAD_DIM):
            maximum = f32(-np.inf)
            for k in range(len(key_indices)):
                scores[k] = _compute_head_dot(query[r, start:], entries[key_indices[k], start:]) * f32(HEAD_DIM**-0.5)
                maximum = max(maximum, scores[k])
            denominator = f32(0)
            for k in range(len(key_indices)):
                scores[k] = exp(scores[k] - maximum)
                denominator += scores[k]
            for k in range(len(key_indices)):
                weight = weights[r, start // HEAD_DIM, key_indices[k]] = scores[k] / denominator
                _add_scaled_head(total[start:], weight, entries[key_indices[k], width + start :])
        _store_row(total, out[r])


@parallel_kernel
def compute_multihead_attention_gradients(
    offsets: Array, query: Array, keys_values: Array, attention_mask: Array, weights: Array, d_out: Array,
    d_query: Array, d_keys_values: Array,
) -> None:  # fmt: skip
    width = query.shape[1]
    for g in prange(len(keys_values)):
        sums, d_weights = np.zeros(keys_values.shape[1:], f32), np.empty(keys_values.shape[1], f32)
        for r in range(offsets[g], offsets[g + 1]):
            key_indices, total = np.flatnonzero(attention_mask[r]), np.zeros(width, f32)
            for start in range(0, width, HEAD_DIM):
                row, mean = weights[r, start // HEAD_DIM], f32(0)
                for n in key_indices:
                    d_weights[n] = _compute_head_dot(d_out[r, start:], keys_values[g, n, width + start :])
                    mean += row[n] * d_weights[n]
                for n in key_indices:
                    d_score = row[n] * (d_weights[n] - mean) * f32(HEAD_DIM**-0.5)
                    _add_scaled_head(total[start:], d_score, keys_values[g, n, start:])
                    _add_scaled_head(sums[n, start:], d_score, query[r, start:])
                    _add_scaled_head(sums[n, width + start :], row[n], d_out[r, start:])
            _store_row(total, d_query[r])
        _store_row(sums.reshape(-1), d_keys_values[g].reshape(-1))


@serial_kernel
def _build_linked_lists(index: Array, rows: int) -> tuple[Array, Array]:
    """For each row, link the positions in `index` that refer to it."""
    first, next_position = np.full(rows, -1), np.empty(len(index), np.int64)
    for k in range(len(index)):
        next_position[k] = first[index[k]]
        first[index[k]] = k
    return first, next_position


@parallel_kernel
def sum_rows(source: Array, index: Array, out: Array) -> None:
    first, next_position = _build_linked_lists(index, len(out))
    for r in prange(len(out)):
        total = np.zeros(out.shape[1], f32)
        k = first[r]
        while k >= 0:
            for j in range(len(total)):
                total[j] += load_float32(source[k, j])
            k = next_position[k]
        for j in range(len(total)):
            out[r, j] = round_to_storage(total[j], out)


@parallel_kernel
def compute_softmax(logits: Array, out: Array) -> None:
    for r in prange(len(logits)):
        _write_softmax(logits[r], out[r])


@parallel_kernel
def compute_log_normalizers(logits: Array, log_normalizers: Array, means: Array) -> None:
    for r in prange(len(logits)):
        log_normalizers[r] = _write_softmax(logits[r], np.empty(logits.shape[1], f32))
        total = f32(0)
        for j in range(logits.shape[1]):
            total += load_float32(logits[r, j])
        means[r] = total / logits.shape[1]


@parallel_kernel
def compute_log_prob_gradients(
    logits: Array, log_normalizers: Array, rows: Array, columns: Array, d_log_probs: Array, d_mean: Array, out: Array
) -> None:
    first, next_position = _build_linked_lists(rows, len(logits))
    width = logits.shape[1]
    for r in prange(len(logits)):
        total = np.zeros(width, f32)
        gradient_sum, uniform_gradient = f32(0), f32(0)
        k = first[r]
        while k >= 0:
            total[columns[k]] += d_log_probs[k]
            gradient_sum += d_log_probs[k] + d_mean[k]
            uniform_gradient += d_mean[k] / f32(width)
            k = next_position[k]
        log_normalizer = log_normalizers[r]
        for j in range(width):
            out[r, j] = round_to_storage(
                total[j] + uniform_gradient - gradient_sum * exp(load_float32(logits[r, j]) - log_normalizer), out
            )


@serial_kernel
def sample_tokens(probabilities: Array, rows: Array, uniforms: Array, out: Array) -> None:
    """Columns are sorted by frequency, so both scans stop early. A negative uniform selects the mode."""
    for k in range(len(rows)):
        row = probabilities[rows[k]]
        cumulative, mode, sampled = 0.0, 0, -1
        for j in range(len(row)):
            cumulative += row[j]
            if row[j] > row[mode]:
                mode = j
            if uniforms[k] < 0:
                if row[mode] > 1.0001 - cumulative:
                    break
            elif cumulative > uniforms[k]:
                sampled = j
                break
        out[k] = mode if sampled < 0 else sampled


@parallel_kernel
def write_transposed(source: Array, start: int, out: Array) -> None:
    """Write `source.T` to `out[:, start:]`, in tiles: rows with a power-of-two stride share cache sets."""
    rows, width = source.shape
    for band in prange((width + TILE_SIZE - 1) // TILE_SIZE):
        tile, left = np.empty((TILE_SIZE, TILE_SIZE), source.dtype), band * TILE_SIZE
        tile_width = min(TILE_SIZE, width - left)
        for top in range(0, rows, TILE_SIZE):
            tile_height = min(TILE_SIZE, rows - top)
            for r in range(tile_height):
                line = source[top + r, left:]
                for j in range(tile_width):
                    tile[r, j] = line[j]
            for j in range(tile_width):
                line = out[left + j, start + top :]
                for r in range(tile_height):
                    line[r] = tile[r, j]


@parallel_kernel
def hash_rows(bits: Array, factors: Array, out: Array) -> None:
    for r in prange(len(bits)):
        total = 0
        for j in range(bits.shape[1]):
            total += bits[r, j] * factors[j]
        out[r] = total


@parallel_kernel
def apply_dropout(source: Array, seed: int, probability: float, out: Array) -> None:
    rows, width = source.shape
    threshold, scale = f32(probability), f32(1 / (1 - probability))
    for r in prange(rows):
        start = np.uint32(seed + np.int64(r) * width)
        for j in range(width):
            is_kept = hash_to_uniform(np.uint32(start + np.uint32(j))) >= threshold
            out[r, j] = round_to_storage(load_float32(source[r, j]) * (scale if is_kept else f32(0)), out)
