# The mini model at the paper's 100 images per object.
results_dir: results/mini-full

datasets:
  objects: {images: 100}
  scenes: {prompts: 60}
  crowded: {prompts: 112}
  coco: {prompts: 100}
  explicit: {prompts: 100}
  implicit: {prompts: 100}
  obfuscated: {prompts: 100}

methods:
  s-vare: {type: s-vare, steps: 200, learning_rate: 2.0e-3, last_scale: 5}
  uce: {type: uce, strength: 100, pairs: 30, preserved: 200}
  saco-calibrated: {type: saco, calibrated: true}
  saco-benign: {type: saco, replacement: benign, kinds: [object]}
  saco-neighbour: {type: saco, replacement: neighbour, kinds: [appearance]}
  negative+saco: {type: combined, of: [negative, saco]}
  slvar-max+saco: {type: combined, of: [slvar-max, saco]}
  evar-a+saco: {type: combined, of: [evar-a, saco]}

scorers:
  lpips: {}
