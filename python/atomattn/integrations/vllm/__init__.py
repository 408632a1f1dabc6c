"""An attention backend for vLLM, which finds it by its entry point. Choose it with `--attention-backend CUSTOM`."""

__all__ = ["register"]


def register() -> None:
    """vLLM calls this in each of its processes. The backend itself is imported only if it is chosen."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # Being installed must not take the one place for a plugin from a backend that holds it.
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, "atomattn.integrations.vllm.backend.AtomattnBackend")
