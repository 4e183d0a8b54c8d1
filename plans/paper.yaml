# Chen et al., section 3, with an MLM small enough for a CPU.
prior:
  kind: inpainter
  size: small
  sparse: true
  mask_ratio: 0.75
  steps: 2000
  batch_size: 8
  learning_rate: 2.0e-3
adaptation:
  steps: 1000
  batch_size: 1
  learning_rate: 7.5e-4
  lr_schedule: constant
  weight_decay: 0.05
  ema_decay: 0.996
  ema_every: null              # M; null is once per pass over the scans
  distillation_fraction: 0.25  # of the steps; eq. 3
  pseudo_weight: 3.6           # lambda in eq. 6
  recon_weight: 1.0
  pseudo_target: teacher
  mirroring: true
  target_augmentation: {gain_range: 0.15, scale_range: 0, blur: 0, noise_scale: 0, zero_padding: 1}  # section 4.1
  result: student
