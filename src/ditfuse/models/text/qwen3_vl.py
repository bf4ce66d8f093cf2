"""The language model of Qwen3-VL, the text encoder of Qwen-Image 2.1, Krea 2 and MiniMax-H3."""

from transformers.models.qwen3_vl import modeling_qwen3_vl as stock

from ditfuse.models.text.qwen3_architecture import family

FAMILY = family(stock, "Qwen3VLText", ("scaling",), attention_reviewed="eae0fa4b 60563b81 fdb7d85e")
