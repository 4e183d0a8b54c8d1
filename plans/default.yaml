# Self-training on pseudo-labels that the prior ranks and corrects. docs/recipes.md describes each key.
prior:
  kind: repairer
  side: 44
  width: 16
  mask_ratio: 0.75
  steps: 1500
  batch_size: 4
  learning_rate: 3.0e-3
adaptation:
  steps: null  # depends on the number of scans and the device
  batch_size: 2
  learning_rate: 7.0e-4
  weight_decay: 0.01
  ema_decay: 0.97
  distillation_fraction: 0
  pseudo_weight: 1
  recon_weight: 0
  distant_background_weight: 20
  pseudo_target: pseudo_labels
  rounds: 4
  scans_per_round: 32
  view_inverse_temperature: 30
  scan_inverse_temperature: 10
  edge_iterations: 150
  first_views:
    - {high: 0.95, gamma: 0.5}
    - {high: 0.85}
    - {equalize: true}
    - {bias_field_width: 0.3, low: 0.2, high: 0.9}
    - {bias_field_width: 0.15, equalize: true}
    - {bias_field_width: 0.15, high: 0.95}
    - {bias_field_width: 0.1}
    - {low: 0.45, high: 0.93, cutoff: 0.985}
    - {low: 0.45, high: 0.96, cutoff: 0.995}
  later_views:
    - {equalize: true}
    - {bias_field_width: 0.15, high: 0.95}
  replay_fraction: 0.4
  source_augmentation: {curve: 0.4, class_intensity: 0.2, random_convolution: 0.1, bias_field: 0.4}
  target_augmentation: {curve: 0.7, class_intensity: 0.8, random_convolution: 0.3, bias_field: 0.7}
  result: selected
