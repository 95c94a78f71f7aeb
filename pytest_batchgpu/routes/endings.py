"""Finish reasons, as real servers spell them. One that is not listed here is a failure."""

from pytest_batchgpu.routes.answer import CUT_OFF
from pytest_batchgpu.text import one_line

CALLS_A_TOOL = {"tool_calls", "function_call", "tool_call", "tool_use"}
_COMPLETE = {
    "stop",  # OpenAI, vLLM, SGLang, llama.cpp, Ollama, Gemini
    "eos",  # Together
    "eos_token",  # TGI
    "end_turn",  # Anthropic, Bedrock
    "stop_sequence",  # Anthropic, TGI, Cohere
    "complete",  # Cohere
    *CALLS_A_TOOL,
}
_OUT_OF_TOKENS = {CUT_OFF, "max_tokens", "max_output_tokens", "model_context_window_exceeded"}


def is_cut_off(finish_reason: str | None) -> bool:
    return finish_reason is not None and finish_reason.lower() in _OUT_OF_TOKENS


def interruption(finish_reason: str | None) -> str | None:
    """Say how the server interrupted an answer. Return None if it is complete or cut off."""
    if finish_reason is None or finish_reason.lower() in _COMPLETE or is_cut_off(finish_reason):
        return None
    return f"the server ended the request with the reason {one_line(finish_reason, 60)}"
