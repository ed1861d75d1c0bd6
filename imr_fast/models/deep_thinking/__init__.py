from imr_fast.models.deep_thinking.model import DeepThinking, DeepThinkingConfig  # noqa: F401
