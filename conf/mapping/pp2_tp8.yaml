pp_size: 2
tp_size: 8
