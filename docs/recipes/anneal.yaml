# The last fifth of pretrain.yaml's schedule, on a better mix. The run keeps its other settings and its optimizer.
data: [web.jsonl:0.2, domain.jsonl:0.4, textbooks.jsonl:0.4]
new_mix: true
steps: 5000
out: runs/pretrain
