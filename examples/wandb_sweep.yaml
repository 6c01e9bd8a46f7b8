# wandb sweep examples/wandb_sweep.yaml, and then on each machine: wandb agent SWEEP_ID
program: train.py
method: bayes
run_cap: 20
metric:
  name: val/bits_per_dim
  goal: minimize
parameters:
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.001
    max: 0.03
  model.depth:
    values: [2, 4, 6]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - experiment=masked_digits
  - ${args_no_hyphens}  # key=value, as Hydra takes it
