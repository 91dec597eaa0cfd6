# nestune run examples/script/sweep.yaml
program: train.py
method: grid
metric:
  name: val_acc
  goal: maximize
parameters:
  lr:
    values: [0.0001, 0.01]
  width:
    value: 64
