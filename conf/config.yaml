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
  help:
    app_name: ggufrun
    template: |
      ggufrun runs GGUF models as they are, on one rank or many.

        ggufrun prompt="What is the capital of France?"
        ggufrun model=m.gguf mapping.pp_size=2 mapping.tp_size=2 input=in.jsonl output=out.jsonl
        ggufrun task=serve model=hf:org/repo:Q4_K_M
        ggufrun task=plan model=hf:org/repo:Q4_K_M cluster=2xh100
        torchrun --nproc-per-node=4 -m launcher model=m.gguf task=score input=in.jsonl

      Keys, with their defaults:
      ${keys:}

      Presets:
      $APP_CONFIG_GROUPS
      --cfg job prints the config, --config-dir and --config-name load your own, and --multirun sweeps over values.
      --hydra-help lists the other flags.
