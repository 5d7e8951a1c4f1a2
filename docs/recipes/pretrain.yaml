# Continued pretraining on a mix. It stops where the decay begins, and anneal.yaml goes on from there.
model: HuggingFaceTB/SmolLM2-135M
data: [web.jsonl:0.7, domain.jsonl:0.3]
eval_data: [web-test.jsonl, domain-test.jsonl]
optimizer: muon
lr: 2e-4
betas: [0.9, 0.95]
weight_decay: 0.1
schedule: wsd
warmup_steps: 100
decay_steps: 5000
decay_ratio: 0.2
batch_tokens: 262144
steps: 4000
out: runs/pretrain
