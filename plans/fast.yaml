# The default method in about a quarter of its time, for a first look on a CPU.
extends: default
prior:
  steps: 400
adaptation:
  steps: 400
  rounds: 3
  later_views: []
