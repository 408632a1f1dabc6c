"""Scores that leave the range of their row's first tile, whose maximum the kernels keep for as long as they can."""

# Weights that grow by e ** 9 still fit float16, by e ** 14 only bfloat16, by e ** 40 only float32, and then nothing.
JUMPS = [9, 14, 40, 300]


def add_score_jumps(q, k, jump):
    """At the default scale, a third of the queries' scores rise by `jump` at key 300, and again for key 555 alone.

    Another third fall, and the rest stay, so that neighbouring rows disagree. Tokens are the first dimension.
    """
    q[..., 0], k[..., 0] = 0, 0
    q[0::3, ..., 0], q[1::3, ..., 0] = q.shape[-1] ** 0.5, -(q.shape[-1] ** 0.5)
    k[300:, ..., 0], k[555, ..., 0] = jump, 2 * jump
