# The keys and their defaults are the dataclasses of launcher/settings/, which Hydra knows as "schema".
defaults:
  - schema
  - mapping: null
  - metadata: null
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  # A single run leaves nothing behind but what it was asked to write.
  run:
    dir: .
  output_subdir: null
  job:
    name: ggufrun
