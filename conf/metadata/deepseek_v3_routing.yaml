# DeepSeek's own routing for V3 and R1, for files that have no group keys: 4 of 8 groups, ranked by their best two.
deepseek2:
  expert_group_count: 8
  expert_group_used_count: 4
  expert_group_best_count: 2
