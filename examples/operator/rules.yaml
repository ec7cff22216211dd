# ggufrun placement=examples/operator/rules.yaml prompt="Hello"
- match: {name: '^blk\.1\.', class: FeedForward}
  replace:
    class: steering.py:Scaled
    kwargs: {factor: 0.5}
