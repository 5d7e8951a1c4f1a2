# DPO, from the adapter of chat.yaml, which is also the reference.
adapter: runs/chat/adapter
data: pairs.jsonl
eval_fraction: 0.05
dpo_beta: 0.1
schedule: cosine
warmup_ratio: 0.1
batch_tokens: 16384
epochs: 1
out: runs/dpo
