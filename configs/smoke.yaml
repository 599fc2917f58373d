# Every rule of the default study except the VLM's, in about a minute. Its numbers mean nothing.
results_dir: results/smoke

backbone: {batch_size: 4}

tasks:
  french_horn: null
  golf_ball: null
  gas_pump: null
  rust: {pairs: {prompts: 12}}

task_defaults:
  object: &small
    book_images: 12
    calibration: {budget: 0.2, background_images: 24, concept_images: 12}
    evar: {steps: 3}
  appearance: {<<: *small, book_images: 1}

datasets:
  objects: {images: 2, names: [church, parachute]}
  scenes: {prompts: 2}
  crowded: {prompts: 2}
  coco: {prompts: 3}
  explicit: {prompts: 3}
  implicit: {prompts: 2}
  obfuscated: {prompts: 2}

methods: {slvar-weak: null, slvar-medium: null, slvar-strong: null, evar-u: null, checker: {retries: 1}}

vlm: null

ablations: {tasks: [church], radius: [0], scales: [], share: [0.1], cross_scale: [true]}
