# DeepSeek's own routing for V2 and V2.5 (V2-Lite has no groups): 3 of 8 groups, ranked by their best score.
deepseek2:
  expert_group_count: 8
  expert_group_used_count: 3
  expert_group_best_count: 1
