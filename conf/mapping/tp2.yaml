pp_size: 1
tp_size: 2
