"""Ask transformers and peft alone, with the adapter off and on: python ask_peft.py FOLDER "A question"."""

import sys

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

folder, question = sys.argv[1:]
model = AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokenizer = AutoTokenizer.from_pretrained(model.peft_config["default"].base_model_name_or_path)
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
)


def answer() -> str:
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


with model.disable_adapter():
    print("without:", answer())
print("with:   ", answer())
