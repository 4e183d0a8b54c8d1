# The paper's own MLM and training length. It needs a GPU.
extends: paper
prior:
  size: paper
  sparse: false
  steps: 168000
  batch_size: 4
  learning_rate: 2.5e-4
