import torch
from atomattn import layouts, planned, planning, params
from atomattn.backends import cute


@layouts.ByLayout
def _dense(options, q, k, v):
    out = layouts.empty_following(q, v.shape[-1])
    build = lambda *t: params.dense_params(*t, causal=options)
    return cute.prepare_forward(lambda *t: build(*t)[0], q, k, v, out), build(q, k, v, out)[1]


def attention(q, k, v, causal=False, mask=None):
    launch, size = _dense(causal, q, k, v)
    out = layouts.empty_following(q, v.shape[-1])
    launch(q, k, v, out, None, q.new_empty(size, dtype=torch.uint8) if size else None, q.shape[-1] ** -0.5)
    return out


def varlen_attention(q, k, v, cq, ck, causal=False):
    spec = params.PlanSpec("packed", len(cq) - 1, len(q), 0, q.shape[1], k.shape[1], q.shape[2], v.shape[2], len(k), causal)
    out = layouts.empty_following(q, v.shape[-1])
    ws = planning.new_workspace(spec, q.device)
    planning.fill(spec, ws, params.packed_batch(cq, ck))
    planned.prepare(spec, "cute", q, k, v, out)(q, k, v, out, None, ws, q.shape[-1] ** -0.5)
    return out
