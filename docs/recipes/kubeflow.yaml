# kubectl apply -f kubeflow.yaml
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: sft
spec:
  runtimeRef:
    name: torch-distributed
  trainer:
    image: my-image-with-tp-autotune
    command: [torchrun, sft.py]  # The runtime sets torchrun's PET_* variables.
    numNodes: 2
    resourcesPerNode:
      limits:
        nvidia.com/gpu: 8
