# A LoRA fine-tune on chats.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: chats.jsonl
eval_fraction: 0.05
lora_rank: 16
lora_dropout: 0.05
lr: 2e-4
schedule: linear
warmup_ratio: 0.03
batch_tokens: 8192
epochs: 2
out: runs/chat
