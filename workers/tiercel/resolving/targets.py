"""The formats of an export, and the spec keys that keep a model from each."""

from typing import Literal

Format = Literal["auto", "qwen3_5", "modelling-file", "recurrent_gemma", "gguf"]
