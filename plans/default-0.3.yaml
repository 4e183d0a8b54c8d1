# The values of `default` in version 0.3, with which `adapt` recognizes the output directory of such a run.
extends: default
adaptation:
  distant_background_weight: 1
  edge_iterations: 60
  first_views:
    - {high: 0.95, gamma: 0.5}
    - {high: 0.85}
    - {equalize: true}
    - {bias_field_width: 0.3, low: 0.2, high: 0.9}
    - {bias_field_width: 0.15, equalize: true}
    - {bias_field_width: 0.15, high: 0.95}
    - {bias_field_width: 0.1}
  target_augmentation: {class_intensity: 0.5}
