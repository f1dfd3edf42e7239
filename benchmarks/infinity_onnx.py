"""Usage: infinity_onnx.py MODEL FOLDER. The graphs for Infinity's ONNX engine, in fp32 and int8."""

import sys

import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

name, folder = sys.argv[1:]
model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager").eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model.config.save_pretrained(folder)
tokenizer.save_pretrained(folder)
given = tokenizer(["a", "b c"], padding=True, return_tensors="pt")
inputs, outputs = ["input_ids", "attention_mask", "token_type_ids"], ["last_hidden_state"]
torch.onnx.export(
    model,
    tuple(given[key] for key in inputs),
    f"{folder}/model.onnx",
    dynamo=False,
    input_names=inputs,
    output_names=outputs,
    opset_version=14,
    dynamic_axes={key: {0: "batch_size", 1: "sequence_length"} for key in inputs + outputs},
)
quantize_dynamic(f"{folder}/model.onnx", f"{folder}/model_quantized.onnx", per_channel=True)
