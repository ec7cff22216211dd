# The first 2 layers and the output head stay on the device, and the other layers do not.
# For another number, copy this file and change the pattern: the first 20 are ^blk\.1?\d$.
- match: {name: '^(blk\.[01]|head)$'}
  resident: true
- match: {class: Block}
  resident: false
