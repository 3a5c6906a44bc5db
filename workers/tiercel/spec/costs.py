"""Parameters and FLOPs, counted from the spec alone."""

from tiercel.spec.model import CONVOLUTION_TAPS, ModelSpec


def _matrix_weights(model: ModelSpec) -> int:
    """Weights that take part in a matrix product. The tied embedding does, as the head."""
    hidden, lru = model.hidden_size, model.lru_width
    mixers = {
        "recurrent": 3 * hidden * lru + 2 * lru * lru // model.gate_blocks,
        "attention": 2 * hidden * hidden + 2 * hidden * model.num_query_groups * model.head_size,
    }
    mlp = (3 if model.gated_linear_unit else 2) * hidden * model.mlp_width
    return model.vocabulary * hidden + sum(mixers[kind] + mlp for kind in model.blocks)


def count_parameters(model: ModelSpec) -> int:
    hidden = model.hidden_size
    # Five biases (x, y, convolution, two gates), the decay and the taps; then the output's bias.
    mixers = {"recurrent": (6 + CONVOLUTION_TAPS) * model.lru_width + hidden, "attention": hidden}
    mlp = (2 if model.gated_linear_unit else 1) * model.mlp_width + hidden
    norms = (2 * model.num_layers + 1) * hidden
    return _matrix_weights(model) + norms + sum(mixers[kind] + mlp for kind in model.blocks)


def flops_per_token(model: ModelSpec, seq_length: int) -> float:
    """Matrix-product FLOPs of a forward and backward pass. Recomputation and masked keys do not count."""
    reach = min(model.window_size + 1, seq_length)
    mean_keys = reach - reach * (reach - 1) / (2 * seq_length)
    attention = 2 * mean_keys * model.hidden_size * model.blocks.count("attention")
    return 6 * (_matrix_weights(model) + attention)
